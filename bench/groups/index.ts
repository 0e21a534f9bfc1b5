import type { Group } from '../comparison.js';
import { channelGroups } from './channel.js';
import { datagrams } from './datagrams.js';
import { idleChannel } from './idle-channel.js';
import { importTime } from './import.js';
import { mpi, mpi4py, mpiRanks, mpiStart } from './mpi.js';
import { net } from './net.js';
import { nullDevice } from './null-device.js';
import { rds, rdsRxe } from './rds.js';
import { remoteMemory, rpc } from './rpc.js';
import { rxe } from './rxe.js';
import { growth, sharing } from './scaling.js';
import { steadyLoad } from './steady-load.js';
import { ucxShm, ucxTcp } from './ucx.js';

export const GROUPS: readonly Group[] = [
  net,
  ucxShm,
  ucxTcp,
  sharing,
  growth,
  rds,
  ...channelGroups,
  steadyLoad,
  idleChannel,
  importTime,
  rpc,
  remoteMemory,
  datagrams,
  mpi,
  mpi4py,
  mpiRanks,
  mpiStart,
  nullDevice,
  rxe,
  rdsRxe,
];

/** The peer: the least that any program must do to send through koffi and see the completion. */
import { readPointer, Scratch, viewAt, writePointer } from '../../ffi/memory/memory.js';
import { ibvQpInitAttr, ibvSendWr, ibvSge, ibvWc } from '../../ffi/rdma/verbs-structs.js';
import { Ibv, operation, verbs } from '../../ffi/rdma/verbs.js';

const POLL_BATCH = 64;
const LOCAL_KEY = 1;

// Offsets in 32-bit words.
const ID = ibvSendWr.at.wr_id / 4;
const SEGMENT = ibvSendWr.size / 4;
const LENGTH = SEGMENT + ibvSge.at.length / 4;
const KEY = SEGMENT + ibvSge.at.lkey / 4;
const COMPLETED_ID = ibvWc.at.wr_id / 4;
const STATUS = ibvWc.at.status / 4;

export function bareLoop(size: number): (count: number) => void {
  const library = verbs();
  const scratch = new Scratch(ibvQpInitAttr.size);
  const device = readPointer(viewAt(library.ibv_get_device_list(scratch.address), 8), 0);
  const context = library.ibv_open_device(device);
  const cq = library.ibv_create_cq(context, POLL_BATCH, 0, 0, 0);
  writePointer(scratch.view, ibvQpInitAttr.at.send_cq, cq);
  const qp = library.ibv_create_qp(library.ibv_alloc_pd(context), scratch.address);
  const post = operation(context, 'post_send');
  const poll = operation(context, 'poll_cq');

  const request = new Scratch(ibvSendWr.size + ibvSge.size + 8 + size);
  const completions = new Scratch(POLL_BATCH * ibvWc.size);
  const requestAddress = request.address;
  const badAddress = requestAddress + ibvSendWr.size + ibvSge.size;
  const completionsAddress = completions.address;
  const payloadLow = (badAddress + 8) | 0;
  const payloadHigh = ((badAddress + 8) / 2 ** 32) | 0;
  writePointer(request.view, ibvSendWr.at.sg_list, requestAddress + ibvSendWr.size);
  request.view.setInt32(ibvSendWr.at.num_sge, 1, true);
  request.view.setInt32(ibvSendWr.at.opcode, Ibv.IBV_WR_SEND, true);
  request.view.setInt32(ibvSendWr.at.send_flags, Ibv.IBV_SEND_SIGNALED, true);
  const wr = new Int32Array(request.bytes.buffer);
  const wc = new Int32Array(completions.bytes.buffer);

  return (count) => {
    for (let id = 0; id < count; id++) {
      wr[ID] = id;
      wr[SEGMENT] = payloadLow;
      wr[SEGMENT + 1] = payloadHigh;
      wr[LENGTH] = size;
      wr[KEY] = LOCAL_KEY;
      const done =
        post(qp, requestAddress, badAddress) === 0 &&
        poll(cq, POLL_BATCH, completionsAddress) === 1;
      if (!done || wc[STATUS] !== 0 || wc[COMPLETED_ID] !== id) throw new Error('A send was lost');
    }
  };
}

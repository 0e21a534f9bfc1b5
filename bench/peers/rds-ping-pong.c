/*
 * A 64-byte ping-pong on the kernel's RDS, over the RDMA device. It is run as "ROLE ADDRESS"; the
 * client prints the median round trip in microseconds.
 */
#include <arpa/inet.h>
#include <err.h>
#include <linux/rds.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>

enum { SIZE = 64, WARM_UP = 300, TRIPS = 2000, SERVER_PORT = 4000 };

static double micros(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static int ascending(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv) {
  if (argc != 3) errx(2, "usage: server|client ADDRESS");
  int is_server = strcmp(argv[1], "server") == 0, transport = RDS_TRANS_IB;
  struct sockaddr_in local = {AF_INET, htons(SERVER_PORT + !is_server), {inet_addr(argv[2])}};
  struct sockaddr_in peer = {AF_INET, htons(SERVER_PORT + is_server), local.sin_addr};
  int fd = socket(AF_RDS, SOCK_SEQPACKET, 0);
  if (fd < 0 || setsockopt(fd, SOL_RDS, SO_RDS_TRANSPORT, &transport, sizeof transport) ||
      bind(fd, (void *)&local, sizeof local) || connect(fd, (void *)&peer, sizeof peer))
    err(1, "socket");

  static double trips[WARM_UP + TRIPS];
  char message[SIZE] = {0};
  if (is_server) puts("listening");
  for (int trip = 0; trip < WARM_UP + TRIPS; trip++) {
    double start = micros();
    if (is_server && recv(fd, message, SIZE, 0) != SIZE) err(1, "recv");
    if (send(fd, message, SIZE, 0) != SIZE) err(1, "send");
    if (!is_server && recv(fd, message, SIZE, 0) != SIZE) err(1, "recv");
    trips[trip] = micros() - start;
  }
  /* Closing discards what is unacknowledged, so the server waits for a final message. */
  if (is_server) return recv(fd, message, SIZE, 0) < 0;
  qsort(trips + WARM_UP, TRIPS, sizeof *trips, ascending);
  printf("%f\n", trips[WARM_UP + TRIPS / 2]);
  return send(fd, message, 0, 0) < 0 || nanosleep(&(struct timespec){0, 200000000}, NULL);
}

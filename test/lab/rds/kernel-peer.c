/*
 * Sockets of the kernel's RDS, worked by remote control: it takes one TCP connection, and answers
 * each line with one line. An answer is a list of numbers, or "error" and the name of an errno.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <linux/rds.h>
#include <linux/sockios.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#define MAX_MESSAGE (1 << 20)

typedef unsigned long long number;

/* Each command is "NAME PORT ADDRESS A B C D", where PORT names one of our sockets. */
static struct {
  int socket;
  unsigned port;
  char address[64];
  number a, b, c, d;
} given;

static int sockets[65536];
static unsigned char buffer[MAX_MESSAGE], pages[MAX_MESSAGE] __attribute__((aligned(4096)));
/* Off the page boundary, so that a cookie's offset matters. */
static unsigned char *const memory = pages + 100;
static FILE *out;

static void fill(unsigned char *bytes, size_t length, unsigned seed) {
  for (size_t at = 0; at < length; at++) bytes[at] = (at + seed) % 251;
}

/* FNV-1a. */
static uint32_t digest(const unsigned char *bytes, size_t length) {
  uint32_t hash = 2166136261;
  for (size_t at = 0; at < length; at++) hash = (hash ^ bytes[at]) * 16777619;
  return hash;
}

static struct addrinfo *resolve(const char *address, unsigned port) {
  static struct addrinfo *found;
  char service[8];
  if (found) freeaddrinfo(found);
  snprintf(service, sizeof service, "%u", port);
  if (getaddrinfo(address, service, &(struct addrinfo){.ai_flags = AI_NUMERICHOST}, &found)) abort();
  return found;
}

static int set(int socket, int level, int name, int value) {
  return setsockopt(socket, level, name, &value, sizeof value);
}

/* Sends `length` bytes of the buffer to the given address and port A, with a control message. */
static ssize_t transmit(size_t length, int flags, int type, const void *data, size_t size) {
  union { struct cmsghdr header; char bytes[256]; } control = {
      .header = {.cmsg_len = CMSG_LEN(size), .cmsg_level = SOL_RDS, .cmsg_type = type}};
  struct addrinfo *to = resolve(given.address, given.a);
  struct msghdr message = {to->ai_addr, to->ai_addrlen, &(struct iovec){buffer, length}, 1,
                           &control, size ? CMSG_SPACE(size) : 0, 0};
  if (size) memcpy(CMSG_DATA(&control.header), data, size);
  return sendmsg(given.socket, &message, flags);
}

/* A: the receive buffer. B: the type of service. */
static int open_socket(void) {
  struct addrinfo *local = resolve(given.address, given.port);
  int fd = sockets[given.port] = socket(AF_RDS, SOCK_SEQPACKET, 0);
  rds_tos_t tos = given.b;
  struct timeval patience = {.tv_sec = 60};
  if (fd < 0 || set(fd, SOL_RDS, SO_RDS_TRANSPORT, RDS_TRANS_IB) ||
      set(fd, SOL_SOCKET, SO_SNDBUFFORCE, 2 * MAX_MESSAGE) ||
      set(fd, SOL_SOCKET, SO_RCVBUFFORCE, given.a) ||
      setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience) ||
      setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience) ||
      bind(fd, local->ai_addr, local->ai_addrlen))
    return -1;
  return tos ? ioctl(fd, SIOCRDSSETTOS, &tos) : 0;
}

static int close_socket(void) { return close(given.socket); }

/* B bytes of the pattern C. With D it does not wait. */
static int send_pattern(void) {
  fill(buffer, given.b, given.c);
  return transmit(given.b, given.d ? MSG_DONTWAIT : 0, 0, NULL, 0) < 0 ? -1 : 0;
}

/* Answers the length, the source port, the digest, any cookie, and 1 more than any RDMA status. */
static int receive(void) {
  struct sockaddr_in6 from = {0};
  union { struct cmsghdr header; char bytes[256]; } control;
  struct msghdr message = {&from, sizeof from, &(struct iovec){buffer, MAX_MESSAGE}, 1,
                           &control, sizeof control, 0};
  struct rds_rdma_notify notice = {.status = -1};
  number cookie = 0;
  ssize_t length = recvmsg(given.socket, &message, 0);
  if (length < 0) return -1;
  for (struct cmsghdr *each = CMSG_FIRSTHDR(&message); each; each = CMSG_NXTHDR(&message, each)) {
    if (each->cmsg_type == RDS_CMSG_RDMA_DEST) memcpy(&cookie, CMSG_DATA(each), sizeof cookie);
    if (each->cmsg_type == RDS_CMSG_RDMA_STATUS) memcpy(&notice, CMSG_DATA(each), sizeof notice);
  }
  fprintf(out, "%zd %u %u %llu %d", length, ntohs(from.sin6_port), digest(buffer, length), cookie,
          notice.status + 1);
  return 0;
}

/* Sends back the next A messages. */
static int echo(void) {
  for (number count = 0; count < given.a; count++) {
    struct sockaddr_in6 from;
    socklen_t size = sizeof from;
    ssize_t length = recvfrom(given.socket, buffer, MAX_MESSAGE, 0, (void *)&from, &size);
    if (length < 0 || sendto(given.socket, buffer, length, 0, (void *)&from, size) < 0) return -1;
  }
  return 0;
}

/* Fills B bytes of memory with the pattern C, and sends their cookie. D: for one use. */
static int offer(void) {
  rds_rdma_cookie_t cookie;
  struct rds_get_mr_args map = {{(uintptr_t)memory, given.b}, (uintptr_t)&cookie,
                                RDS_RDMA_READWRITE | (given.d ? RDS_RDMA_USE_ONCE : 0)};
  fill(memory, given.b, given.c);
  return transmit(1, 0, RDS_CMSG_RDMA_MAP, &map, sizeof map) < 0 ? -1 : 0;
}

/* Frees the region of the cookie A. */
static int revoke_cookie(void) {
  struct rds_free_mr_args region = {given.a, RDS_RDMA_INVALIDATE};
  return setsockopt(given.socket, SOL_RDS, RDS_FREE_MR, &region, sizeof region);
}

/* Moves B bytes between the memory and the cookie D, and sends one byte after them. */
static int transfer(int flags) {
  struct rds_iovec local = {(uintptr_t)memory, given.b};
  struct rds_rdma_args rdma = {given.d, {0, given.b}, (uintptr_t)&local, 1,
                               flags | RDS_RDMA_FENCE | RDS_RDMA_NOTIFY_ME, 0};
  fill(memory, given.b, given.c);
  return transmit(1, 0, RDS_CMSG_RDMA_ARGS, &rdma, sizeof rdma) < 0 ? -1 : 0;
}

static int read_remote(void) { return transfer(0); }
static int write_remote(void) { return transfer(RDS_RDMA_READWRITE); }

/* Answers the digest of the first A bytes of the memory. */
static int inspect(void) { return fprintf(out, "%u", digest(memory, given.a)); }

static const struct { const char *name; int (*run)(void); } commands[] = {
    {"open", open_socket}, {"close", close_socket},   {"send", send_pattern}, {"receive", receive},
    {"echo", echo},        {"offer", offer},          {"revoke", revoke_cookie},
    {"read", read_remote}, {"write", write_remote},   {"inspect", inspect},
};

int main(int argc, char **argv) {
  if (argc != 3) return 2;
  struct addrinfo *local = resolve(argv[1], atoi(argv[2]));
  int listener = socket(local->ai_family, SOCK_STREAM, 0);
  if (bind(listener, local->ai_addr, local->ai_addrlen) || listen(listener, 1)) return 1;
  if (poll(&(struct pollfd){listener, POLLIN, 0}, 1, 120000) != 1) return 1;
  int control = accept(listener, NULL, NULL);
  set(control, IPPROTO_TCP, TCP_NODELAY, 1);
  FILE *in = fdopen(control, "r");
  out = fdopen(dup(control), "w");

  char name[16];
  while (fscanf(in, "%15s %u %63s %llu %llu %llu %llu", name, &given.port, given.address, &given.a,
                &given.b, &given.c, &given.d) == 7) {
    int result = -1;
    errno = ENOSYS;
    given.socket = sockets[given.port];
    for (size_t at = 0; at < sizeof commands / sizeof *commands; at++) {
      if (strcmp(name, commands[at].name) == 0) result = commands[at].run();
    }
    if (result < 0) fprintf(out, "error %s", strerrorname_np(errno));
    fputc('\n', out);
    fflush(out);
  }
  return 0;
}

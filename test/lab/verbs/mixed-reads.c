/*
 * Shows, in plain verbs, the rxe fault that `failsMixedReads` works around. The lab's README.md has the command.
 *
 *     mixed-reads ADDRESS serve
 *     mixed-reads ADDRESS mixed|apart SECONDS
 *
 * The client keeps reads and sends in flight, together or in turn, and connects again after a
 * failure. Each word of a source holds its own index, so any range can be checked.
 */
#include <err.h>
#include <poll.h>
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { DEPTH = 8, SLOT_WORDS = 32768, SOURCE_WORDS = 2 * SLOT_WORDS, STALL_SECONDS = 10 };
#define PORT "7471"
/* 4.096 us << 15 = 134 ms, so that a lost last packet does not idle the run for seconds. */
#define ACK_TIMEOUT 15

static struct {
  uint32_t source[SOURCE_WORDS];
  uint32_t sinks[DEPTH][SLOT_WORDS];
} memory;

struct remote { uint64_t address; uint32_t key; };
struct request { int is_read; uint32_t first, words; };
static long reads, sends, wrong_reads, connections, stalls;

#define CHECK(ok) do { if (!(ok)) err(2, #ok); } while (0)

static struct rdma_cm_id *create_id(const char *address, int flags) {
  struct rdma_addrinfo hints = { .ai_flags = flags, .ai_port_space = RDMA_PS_TCP }, *info;
  struct ibv_qp_init_attr attributes = { .cap = { DEPTH, DEPTH, 1, 1, 0 }, .sq_sig_all = 1 };
  struct rdma_cm_id *id;
  CHECK(rdma_getaddrinfo(address, PORT, &hints, &info) == 0);
  CHECK(rdma_create_ep(&id, info, NULL, &attributes) == 0);
  rdma_freeaddrinfo(info);
  return id;
}

/* Returns the index of the first wrong word, or `words`. */
static uint32_t first_wrong(const uint32_t *sink, uint32_t first, uint32_t words) {
  uint32_t at = 0;
  while (at < words && sink[at] == first + at) at++;
  return at;
}

static int poll_one(struct ibv_cq *cq, struct ibv_wc *wc) {
  for (time_t start = time(NULL); time(NULL) - start < STALL_SECONDS;)
    if (ibv_poll_cq(cq, 1, wc) == 1) return wc->status == IBV_WC_SUCCESS;
  stalls++;
  return 0;
}

static void serve(struct rdma_cm_id *listener) {
  struct rdma_cm_id *id;
  struct ibv_mr *mr;
  struct ibv_wc wc;
  CHECK(rdma_get_request(listener, &id) == 0);
  CHECK(mr = rdma_reg_read(id, &memory, sizeof memory));
  for (int slot = 0; slot < DEPTH; slot++)
    CHECK(rdma_post_recv(id, memory.sinks[slot], memory.sinks[slot], 4 * SLOT_WORDS, mr) == 0);
  struct remote remote = { (uintptr_t)memory.source, mr->rkey };
  struct rdma_conn_param reply = { &remote, sizeof remote, DEPTH, DEPTH, .rnr_retry_count = 7 };
  if (rdma_accept(id, &reply) == 0) {
    struct ibv_qp_attr timer = { .min_rnr_timer = 12 };
    CHECK(ibv_modify_qp(id->qp, &timer, IBV_QP_MIN_RNR_TIMER) == 0);
    /* The client's disconnect, or its next request, makes an event channel readable. */
    struct pollfd events[] = { { id->channel->fd, POLLIN }, { listener->channel->fd, POLLIN } };
    while (poll(events, 2, 1) == 0) {
      while (ibv_poll_cq(id->recv_cq, 1, &wc) == 1 && wc.status == IBV_WC_SUCCESS) {
        uint32_t *sink = (uint32_t *)wc.wr_id, words = wc.byte_len / 4;
        if (first_wrong(sink, sink[0], words) < words) puts("A send delivered wrong bytes");
        CHECK(rdma_post_recv(id, sink, sink, 4 * SLOT_WORDS, mr) == 0);
      }
    }
  }
  rdma_destroy_ep(id);
  rdma_dereg_mr(mr);
}

static void check_read(const uint32_t *sink, struct request read) {
  uint32_t at = first_wrong(sink, read.first, read.words), untouched = 0;
  reads++;
  if (at == read.words) return;
  wrong_reads++;
  for (uint32_t word = at; word < read.words; word++) untouched += sink[word] == UINT32_MAX;
  printf("A read of %u bytes succeeded, but is wrong from byte %u; %u bytes were never written\n",
         4 * read.words, 4 * at, 4 * untouched);
}

static void transfer(struct rdma_cm_id *id, struct ibv_mr *mr, int is_mixed, time_t end) {
  struct remote remote = *(const struct remote *)id->event->param.conn.private_data;
  struct request requests[DEPTH];
  struct ibv_wc wc;
  int is_read = 0;
  for (long posted = 0, completed = 0; time(NULL) < end; completed++) {
    for (; posted - completed < DEPTH; posted++, is_read = rand() % 2) {
      if (!is_mixed && posted > completed && requests[completed % DEPTH].is_read != is_read) break;
      uint32_t *sink = memory.sinks[posted % DEPTH];
      uint32_t first = rand() % SLOT_WORDS, words = 1 + rand() % SLOT_WORDS;
      requests[posted % DEPTH] = (struct request){ is_read, first, words };
      memset(sink, 0xff, 4 * words);
      if (is_read ? rdma_post_read(id, NULL, sink, 4 * words, mr, 0, remote.address + 4 * first, remote.key)
                  : rdma_post_send(id, NULL, memory.source + first, 4 * words, mr, 0)) return;
    }
    if (!poll_one(id->send_cq, &wc)) return;
    if (requests[completed % DEPTH].is_read) check_read(memory.sinks[completed % DEPTH], requests[completed % DEPTH]);
    else sends++;
  }
}

static void visit(const char *address, int is_mixed, time_t end) {
  struct rdma_cm_id *id = create_id(address, 0);
  struct rdma_conn_param request = { NULL, 0, DEPTH, DEPTH, .retry_count = 7, .rnr_retry_count = 7 };
  struct ibv_mr *mr;
  uint8_t timeout = ACK_TIMEOUT;
  CHECK(mr = rdma_reg_msgs(id, &memory, sizeof memory));
  CHECK(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1) == 0);
  if (rdma_connect(id, &request) == 0) {
    connections++;
    transfer(id, mr, is_mixed, end);
  }
  rdma_destroy_ep(id);
  rdma_dereg_mr(mr);
}

int main(int argc, char **argv) {
  if (argc < 3 || argc != 3 + !!strcmp(argv[2], "serve")) errx(2, "the usage is at the top of the source");
  setlinebuf(stdout);
  for (uint32_t word = 0; word < SOURCE_WORDS; word++) memory.source[word] = word;
  if (argc == 3) {
    struct rdma_cm_id *listener = create_id(argv[1], RAI_PASSIVE);
    CHECK(rdma_listen(listener, DEPTH) == 0);
    for (;;) serve(listener);
  }
  for (time_t end = time(NULL) + atoi(argv[3]); time(NULL) < end;)
    visit(argv[1], strcmp(argv[2], "mixed") == 0, end);
  printf("%s: %ld reads, %ld of them wrong; %ld sends; %ld connections; %ld stalls\n", argv[2], reads,
         wrong_reads, sends, connections, stalls);
  return wrong_reads > 0;
}

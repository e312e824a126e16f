/* Two ranks on two hosts, whose network is down for longer than the keepalive time. MPI's messages arrive
 * afterwards, and a UCP endpoint with error handling reports the outage. The arguments are the commands
 * with which rank 0 takes the network down and brings it up. */
#include <ucp/api/ucp.h>
#include <unistd.h>

#include "job.h"

enum { ADDRESS_SIZE = 4096, MESSAGES = 4, SECONDS_AFTER_THE_ERROR = 4 };

static ucs_status_t failure = UCS_OK;

static void on_error(void *argument, ucp_ep_h endpoint, ucs_status_t status) {
    (void)argument, (void)endpoint;
    failure = status;
}

static ucs_status_t finish(ucp_worker_h worker, ucs_status_ptr_t request) {
    if (!UCS_PTR_IS_PTR(request)) return UCS_PTR_STATUS(request);
    ucs_status_t status;
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) ucp_worker_progress(worker);
    ucp_request_free(request);
    return status;
}

/* Returns an endpoint with error handling to the other rank, which has carried a message each way. */
static ucp_ep_h connect_with_error_handling(ucp_worker_h worker) {
    static char theirs[ADDRESS_SIZE];
    ucp_address_t *ours;
    size_t size;
    CHECK_EQUAL(ucp_worker_get_address(worker, &ours, &size), UCS_OK);
    MPI_Sendrecv(ours, size, MPI_BYTE, !rank, 0, theirs, ADDRESS_SIZE, MPI_BYTE, !rank, 0, WORLD, MPI_STATUS_IGNORE);
    ucp_worker_release_address(worker, ours);
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = (ucp_address_t *)theirs,
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler.cb = on_error,
    };
    ucp_ep_h endpoint;
    ucp_request_param_t plain = {0};
    CHECK_EQUAL(ucp_ep_create(worker, &params, &endpoint), UCS_OK);
    CHECK_EQUAL(finish(worker, ucp_tag_send_nbx(endpoint, "", 0, 1, &plain)), UCS_OK);
    CHECK_EQUAL(finish(worker, ucp_tag_recv_nbx(worker, theirs, 0, 1, -1, &plain)), UCS_OK);
    return endpoint;
}

int main(int count, char **arguments) {
    static const int sizes[MESSAGES] = {8, 5000, 100000, 4 << 20};
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    CHECK(ranks == 2 && count == 3);

    ucp_context_h context;
    ucp_worker_h worker;
    ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    CHECK_EQUAL(ucp_init(&features, NULL, &context), UCS_OK);
    CHECK_EQUAL(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker), UCS_OK);
    ucp_ep_h endpoint = connect_with_error_handling(worker);

    /* Rank 1 needs nothing more of the network once this has arrived. */
    if (rank == 1) MPI_Send(NULL, 0, MPI_BYTE, 0, 0, WORLD);
    if (rank == 0) {
        MPI_Recv(NULL, 0, MPI_BYTE, 1, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK_EQUAL(system(arguments[1]), 0);
    }

    uint8_t *sent[MESSAGES], *received[MESSAGES];
    MPI_Request requests[2 * MESSAGES];
    for (int i = 0; i < MESSAGES; i++) {
        sent[i] = filled(sizes[i], i);
        received[i] = blank(sizes[i]);
        MPI_Isend(sent[i], sizes[i], MPI_BYTE, !rank, 1, WORLD, &requests[i]);
        MPI_Irecv(received[i], sizes[i], MPI_BYTE, !rank, 1, WORLD, &requests[MESSAGES + i]);
    }
    int is_done = 0;
    for (double end = 0; !end || MPI_Wtime() < end; usleep(1000)) {
        ucp_worker_progress(worker);
        MPI_Status statuses[2 * MESSAGES];
        MPI_Testall(2 * MESSAGES, requests, &is_done, statuses);
        if (failure != UCS_OK && !end) end = MPI_Wtime() + SECONDS_AFTER_THE_ERROR;
    }
    CHECK_EQUAL(failure, UCS_ERR_ENDPOINT_TIMEOUT);
    if (rank == 0) {
        CHECK(!is_done);
        CHECK_EQUAL(system(arguments[2]), 0);
    }
    wait_for_all(2 * MESSAGES, requests);
    for (int i = 0; i < MESSAGES; i++) CONSUME(received[i], sizes[i], !rank, i);
    barrier();

    ucp_request_param_t force = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
    finish(worker, ucp_ep_close_nbx(endpoint, &force));
    ucp_worker_destroy(worker);
    ucp_cleanup(context);
    MPI_Finalize();
    return report();
}

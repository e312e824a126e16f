/*
 * A C client of the Rust server in ucp/examples/rpc.rs, which describes the messages.
 *
 *     cc capi/examples/rpc_client.c -o rpc_client -Wl,-rpath,$PREFIX/lib \
 *         $(PKG_CONFIG_PATH=$PREFIX/lib/pkgconfig pkg-config --cflags --libs ucx)
 *     cargo run --example rpc --features tokio -- ./rpc_client
 */

#include <arpa/inet.h>
#include <stdbool.h>
#include <stdlib.h>
#include <ucp/api/ucp.h>

enum { CALL = 1, REPLY = 2 };

struct header {
    uint64_t id, length, delay;
};

/* What the handler has kept of a reply. */
struct reply {
    bool arrived;
    void *data;
    size_t length;
};

static void check(const char *action, ucs_status_t status)
{
    if (status != UCS_OK) {
        fprintf(stderr, "cannot %s: %s\n", action, ucs_status_string(status));
        exit(1);
    }
}

/* A call gives NULL if it is complete, an error status, or a request. */
static ucs_status_t finish(ucp_worker_h worker, ucs_status_ptr_t request)
{
    if (!UCS_PTR_IS_PTR(request))
        return UCS_PTR_STATUS(request);
    ucs_status_t status;
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS)
        ucp_worker_progress(worker);
    ucp_request_free(request);
    return status;
}

static ucs_status_t on_reply(void *arg, const void *header, size_t header_length, void *data,
                             size_t length, const ucp_am_recv_param_t *param)
{
    *(struct reply *)arg = (struct reply){.arrived = true, .data = data, .length = length};
    return UCS_INPROGRESS; /* This keeps the data, or the claim to it if it is still with the server. */
}

static void on_error(void *arg, ucp_ep_h endpoint, ucs_status_t status)
{
    check("reach the server", status);
}

static void fetch(ucp_worker_h worker, ucp_ep_h endpoint, struct reply *reply, struct header call)
{
    ucp_request_param_t plain = {0};
    ucp_request_param_t with_reply = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                      .flags = UCP_AM_SEND_FLAG_REPLY};
    reply->arrived = false;
    check("call",
          finish(worker, ucp_am_send_nbx(endpoint, CALL, &call, sizeof call, NULL, 0, &with_reply)));
    while (!reply->arrived)
        ucp_worker_progress(worker);

    uint8_t *bytes = malloc(reply->length);
    check("hold the reply", bytes ? UCS_OK : UCS_ERR_NO_MEMORY);
    check("receive the reply",
          finish(worker, ucp_am_recv_data_nbx(worker, reply->data, bytes, reply->length, &plain)));

    bool right = reply->length == call.length;
    for (size_t index = 0; index < reply->length; index++)
        right &= bytes[index] == index % 251;
    check("verify the reply", right ? UCS_OK : UCS_ERR_IO_ERROR);
    free(bytes);
}

int main(int argc, char **argv)
{
    char host[16];
    uint16_t port;
    struct sockaddr_in server = {.sin_family = AF_INET};
    if (argc != 2 || sscanf(argv[1], "%15[^:]:%hu", host, &port) != 2 ||
        inet_pton(AF_INET, host, &server.sin_addr) != 1) {
        fprintf(stderr, "usage: rpc_client IPV4:PORT\n");
        return 2;
    }
    server.sin_port = htons(port);

    ucp_context_h context;
    ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_AM};
    check("make a context", ucp_init(&features, NULL, &context));
    ucp_worker_h worker;
    check("make a worker", ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker));

    struct reply reply;
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                      UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = REPLY,
        .cb = on_reply,
        .arg = &reply,
    };
    check("set the handler", ucp_worker_set_am_recv_handler(worker, &handler));

    ucp_ep_h endpoint;
    ucp_ep_params_t way = {
        .field_mask = UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
        .sockaddr = {.addr = (struct sockaddr *)&server, .addrlen = sizeof server},
        .err_handler = {.cb = on_error},
    };
    check("make an endpoint", ucp_ep_create(worker, &way, &endpoint));

    fetch(worker, endpoint, &reply, (struct header){.id = 1, .length = 100});
    fetch(worker, endpoint, &reply, (struct header){.id = 2, .length = 4 << 20});
    puts("the C client has checked its replies");

    check("close", finish(worker, ucp_ep_close_nbx(endpoint, &(ucp_request_param_t){0})));
    ucp_worker_destroy(worker);
    ucp_cleanup(context);
    return 0;
}

/* Connections by socket address. Rank 0 listens. */
#include <arpa/inet.h>

#include "rig.h"

static ucp_listener_h listener;
static ucp_conn_request_h request;
static struct sockaddr_in server;

static void on_request(ucp_conn_request_h arrived, void *argument)
{
    CHECK(argument == &server && !request);
    request = arrived;
}

static void on_accept(ucp_ep_h accepted, void *argument)
{
    CHECK(argument == &server && !ep);
    ep = accepted;
}

static ucs_status_t listen_with(uint64_t handler, ucp_listener_h *made)
{
    ucp_listener_params_t params = {
        .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | handler,
        .sockaddr = {(struct sockaddr *)&server, sizeof server},
        .accept_handler = {on_accept, &server},
        .conn_handler = {on_request, &server},
    };
    return ucp_listener_create(worker, &params, made);
}

static void start(uint64_t handler)
{
    request = NULL;
    if (rank == 1) return hear(&server, sizeof server);
    server = (struct sockaddr_in){AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    OK(listen_with(handler, &listener));
    ucp_listener_attr_t attr = {UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    OK(ucp_listener_query(listener, &attr));
    memcpy(&server, &attr.sockaddr, sizeof server);
    CHECK(server.sin_port && server.sin_addr.s_addr == htonl(INADDR_LOOPBACK));
    tell(&server, sizeof server);
}

static ucp_ep_params_t handling_errors(uint64_t fields)
{
    return (ucp_ep_params_t){
        fields | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .err_mode = UCP_ERR_HANDLING_MODE_PEER, .err_handler = {record_failure, &failure}};
}

static ucp_ep_params_t to_the_server(void)
{
    ucp_ep_params_t params = handling_errors(UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR);
    params.flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER | UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID;
    params.sockaddr = (ucs_sock_addr_t){(struct sockaddr *)&server, sizeof server};
    return params;
}

static void call(void)
{
    ucp_ep_params_t params = to_the_server();
    OK(ucp_ep_create(worker, &params, &ep));
}

static void accept_on(ucp_worker_h acceptor)
{
    ucp_ep_params_t params = handling_errors(UCP_EP_PARAM_FIELD_CONN_REQUEST);
    UNTIL(request);
    params.conn_request = request;
    OK(ucp_ep_create(acceptor, &params, &ep));
}

static void abandon(void)
{
    finish(ucp_ep_close_nb(ep, UCP_EP_CLOSE_MODE_FORCE));
    ep = NULL;
}

static void talk(void)
{
    char *buffer = zeroed(LARGE);
    size_t length;
    ucp_request_param_t all = with_flags(UCP_STREAM_RECV_FLAG_WAITALL);
    void *send = ucp_stream_send_nbx(ep, pattern(rank), LARGE, &plain);
    DONE(ucp_stream_recv_nbx(ep, buffer, LARGE, &length, &all));
    DONE(send);
    SAME(buffer, pattern(1 - rank), LARGE);
    barrier();
}

/* The client closes in good order, and the server hears of it. */
static void part(void)
{
    if (rank == 1) {
        DONE(ucp_ep_close_nbx(ep, &plain));
        ep = NULL;
        EQUAL(failure.calls, 0);
        return;
    }
    UNTIL(failure.calls);
    CHECK(failure.request == ep && failure.status == UCS_ERR_CONNECTION_RESET);
    abandon();
    ucp_listener_destroy(listener);
}

TEST(a_server_learns_who_calls_and_accepts, .bare = true)
{
    context = new_context();
    ucp_worker_params_t params = {UCP_WORKER_PARAM_FIELD_CLIENT_ID, .client_id = 0xfeedface12345};
    OK(ucp_worker_create(context, &params, &worker));
    start(UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
    ucp_conn_request_attr_t caller = {UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR |
                                      UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID};
    if (rank == 0) {
        UNTIL(request);
        OK(ucp_conn_request_query(request, &caller));
        EQUAL(caller.client_id, params.client_id);
        accept_on(worker);
    } else {
        call();
    }
    talk();

    ucp_ep_attr_t attr = {UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR | UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR};
    OK(ucp_ep_query(ep, &attr));
    SAME(rank == 0 ? &attr.local_sockaddr : &attr.remote_sockaddr, &server, 8);
    SAME(exchange(&attr.local_sockaddr, 8), &attr.remote_sockaddr, 8);
    if (rank == 0) SAME(&caller.client_address, &attr.remote_sockaddr, 8);
    part();
}

TEST(a_server_accepts_on_another_worker, .unconnected = true)
{
    start(UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
    if (rank == 0) accept_on(other_worker = new_worker(context));
    else call();
    talk();
    if (rank == 1) send_tag(1, "for the other", 13);
    if (rank == 0) DONE(ucp_tag_recv_nbx(other_worker, zeroed(13), 13, 1, EXACT, &plain));
    part();
}

TEST(the_older_listener_accepts_by_itself, .unconnected = true, .logs = true)
{
    start(UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER);
    ucp_ep_params_t params = to_the_server();
    params.field_mask &= ~(UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER);
    if (rank == 1) OK(ucp_ep_create(worker, &params, &ep));
    UNTIL(ep);
    params = (ucp_ep_params_t){UCP_EP_PARAM_FIELD_USER_DATA, .user_data = &server};
    DONE(ucp_ep_modify_nb(ep, &params));
    ucp_ep_attr_t attr = {UCP_EP_ATTR_FIELD_USER_DATA};
    OK(ucp_ep_query(ep, &attr));
    CHECK(attr.user_data == &server);
    if (rank == 0) ucp_listener_destroy(listener);
    talk();
}

TEST(a_client_calls_from_the_address_that_it_names, .unconnected = true)
{
    /* UCX takes only an address that a device lists. */
    struct sockaddr_in local = {AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK + on_rucx)};
    start(UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
    if (rank == 0) {
        ucp_conn_request_attr_t caller = {UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR};
        UNTIL(request);
        OK(ucp_conn_request_query(request, &caller));
        EQUAL(((struct sockaddr_in *)&caller.client_address)->sin_addr.s_addr, local.sin_addr.s_addr);
        accept_on(worker);
    } else {
        ucp_ep_params_t params = to_the_server();
        params.field_mask |= UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR;
        params.local_sockaddr = (ucs_sock_addr_t){(struct sockaddr *)&local, sizeof local};
        OK(ucp_ep_create(worker, &params, &ep));
    }
    talk();
    part();
}

TEST(a_rejected_client_is_told_so, .unconnected = true, .logs = true)
{
    start(UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
    if (rank == 0) {
        UNTIL(request);
        OK(ucp_listener_reject(listener, request));
        barrier();
        return ucp_listener_destroy(listener);
    }
    call();
    void *send = ucp_tag_send_nbx(ep, "hello", 5, 1, &plain);
    UNTIL(failure.calls);
    STATUS(failure.status, UCS_ERR_REJECTED);
    CHECK(finish(send) < 0);
    abandon();
    barrier();
}

TEST(a_port_is_busy_until_its_listener_is_destroyed, .unconnected = true, .logs = true)
{
    ucp_listener_h second;
    start(UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
    if (rank == 0) {
        STATUS(listen_with(UCP_LISTENER_PARAM_FIELD_CONN_HANDLER, &second), UCS_ERR_BUSY);
        ucp_listener_destroy(listener);
        OK(listen_with(UCP_LISTENER_PARAM_FIELD_CONN_HANDLER, &second));
        ucp_listener_destroy(second);
    }
    barrier();
    if (rank == 0) return;
    call();
    UNTIL(failure.calls);
    CHECK(failure.status < 0);
    abandon();
}

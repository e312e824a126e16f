/* The child of a fork. */
#include <sys/wait.h>

#include "rig.h"

static void be_the_child(struct window window, void *receive)
{
    char byte = 0;
    struct outcome outcome = {0};
    ucp_request_param_t calling = on_tag(&outcome);
    ucp_worker_params_t worker_params = {0};
    ucp_worker_h unmade;
    STATUS(finish(ucp_tag_send_nbx(ep, "a child", 8, 1, &plain)), UCS_ERR_UNSUPPORTED);
    STATUS(finish(ucp_put_nbx(ep, "a child", 8, window.remote, window.key, &plain)), UCS_ERR_UNSUPPORTED);
    STATUS(finish(ucp_tag_recv_nbx(worker, &byte, 1, 3, EXACT, &calling)), UCS_ERR_UNSUPPORTED);
    STATUS(ucp_worker_flush(worker), UCS_ERR_UNSUPPORTED);
    STATUS(ucp_worker_create(context, &worker_params, &unmade), UCS_ERR_UNSUPPORTED);
    EQUAL(ucp_worker_progress(worker), 0);
    ucp_request_cancel(worker, receive);
    STATUS(finish(receive), UCS_ERR_UNSUPPORTED);

    /* As the destructors of a language's bindings would. */
    ucp_rkey_destroy(window.key);
    OK(ucp_mem_unmap(context, window.memory));
    STATUS(finish(ucp_ep_close_nbx(ep, &plain)), UCS_ERR_UNSUPPORTED);
    ucp_worker_destroy(worker);
    ucp_cleanup(context);

    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS};
    size_t length;
    worker = new_worker(context = new_context());
    OK(ucp_worker_get_address(worker, (ucp_address_t **)&params.address, &length));
    OK(ucp_ep_create(worker, &params, &ep));
    send_tag(4, "my own", 7);
    expect_tag(4, "my own", 7);
    /* What is inherited is never freed, which a leak checker would report at an exit. */
    execlp("true", "true", NULL);
    FAIL("there is no program named true");
}

TEST(a_child_gets_errors_from_inherited_handles_and_harms_nothing, .only_rucx = true, .logs = true)
{
    char got[8] = "";
    int status;
    struct window window = open_window(4096, true);
    void *receive = ucp_tag_recv_nbx(worker, got, sizeof got, 1, EXACT, &plain);
    warm_up();
    memcpy(window.local, "parent", 7);
    pid_t child = fork();
    if (child == 0) be_the_child(window, receive);
    CHECK(waitpid(child, &status, 0) == child);
    EQUAL(status, 0);
    CONTAINS(logged(), "forked");
    barrier();
    send_tag(1, "a parent", 8);
    DONE(receive);
    SAME(got, "a parent", 8);
    DONE(ucp_get_nbx(ep, got, 7, window.remote, window.key, &plain));
    SAME(got, "parent", 7);
    close_window(window);
}

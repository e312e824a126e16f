/* A user's program, in C or C++: it sends itself 100 messages of 8 bytes, and names its library. */
#include <stdio.h>
#include <string.h>

#include <ucp/api/ucp.h>

static int wait_for(ucp_worker_h worker, void *request)
{
    ucs_status_t status = UCS_PTR_STATUS(request);
    while (status == UCS_INPROGRESS) {
        ucp_worker_progress(worker);
        status = ucp_request_check_status(request);
    }
    if (UCS_PTR_IS_PTR(request)) ucp_request_free(request);
    if (status != UCS_OK) puts(ucs_status_string(status));
    return status;
}

int main(void)
{
    static ucp_params_t params;
    static ucp_worker_params_t worker_params;
    static ucp_ep_params_t ep_params;
    static ucp_request_param_t plain;
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_address_t *address;
    ucp_ep_h ep;
    size_t length;

    params.field_mask = UCP_PARAM_FIELD_FEATURES;
    params.features = UCP_FEATURE_TAG;
    if (ucp_init(&params, NULL, &context) || ucp_worker_create(context, &worker_params, &worker) ||
        ucp_worker_get_address(worker, &address, &length)) {
        return 1;
    }
    ep_params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
    ep_params.address = address;
    if (ucp_ep_create(worker, &ep_params, &ep)) return 1;
    for (int i = 0; i < 100; i++) {
        char got[8] = "";
        void *receive = ucp_tag_recv_nbx(worker, got, sizeof got, 1, UINT64_MAX, &plain);
        if (wait_for(worker, ucp_tag_send_nbx(ep, "message", 8, 1, &plain)) ||
            wait_for(worker, receive) || strcmp(got, "message")) {
            return 1;
        }
    }
    /* It leaves without cleaning up, as many programs do. */
    printf("%s\n", ucp_get_version_string());
    return 0;
}

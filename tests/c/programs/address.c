/* `address make` writes a worker's address to standard output. `address use` connects to one from
 * standard input, and prints the status. */
#include <string.h>

#include <ucp/api/ucp.h>

int main(int argc, char **argv)
{
    static char bytes[4096];
    ucp_params_t params = {UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_context_h context;
    ucp_worker_h worker;
    if (argc != 2 || ucp_init(&params, NULL, &context) ||
        ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker)) {
        return 1;
    }
    if (!strcmp(argv[1], "make")) {
        ucp_address_t *address;
        size_t length;
        return ucp_worker_get_address(worker, &address, &length) || !fwrite(address, length, 1, stdout);
    }
    ucp_ep_h ep;
    ucp_ep_params_t to = {UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, (ucp_address_t *)bytes};
    if (!fread(bytes, 1, sizeof bytes, stdin)) return 1;
    printf("status %d\n", ucp_ep_create(worker, &to, &ep));
    return 0;
}

/* The few functions of the other libraries that MPI and UCX's examples call. */
#include <arpa/inet.h>

#include "rig.h"

/* The loader finds these as it does for those programs, which have UCX's other headers. */
ucs_status_t ucs_str_to_memunits(const char *text, void *size);
const char *ucs_sockaddr_str(const struct sockaddr *address, char *text, size_t room);
char *ucs_strncpy_safe(char *to, const char *from, size_t room);
ucs_status_t uct_query_components(void ***components, unsigned *count);
void uct_release_component_list(void **components);
void ucm_set_external_event(int events);
void ucm_vm_munmap(void *address, size_t length);
ucs_status_t ucm_test_external_events(int events);

TEST(sizes_addresses_and_names_become_text_and_back, .solo = true, .bare = true)
{
    size_t size;
    OK(ucs_str_to_memunits("64K", &size));
    EQUAL(size, 65536);
    OK(ucs_str_to_memunits("inf", &size));
    CHECK(size == SIZE_MAX);
    STATUS(ucs_str_to_memunits("plenty", &size), UCS_ERR_INVALID_PARAM);

    struct sockaddr_in address = {AF_INET, htons(1234), {htonl(INADDR_LOOPBACK)}};
    CHECK(!strcmp(ucs_sockaddr_str((void *)&address, garbage(64), 64), "127.0.0.1:1234"));
    CHECK(!strcmp(ucs_strncpy_safe(garbage(8), "more than fits", 8), "more th"));
}

TEST(there_are_no_uct_components, .solo = true, .bare = true, .only_rucx = true)
{
    void **components;
    unsigned count = 1;
    OK(uct_query_components(&components, &count));
    EQUAL(count, 0);
    uct_release_component_list(components);
}

/* As Open MPI's memory hooks report them. */
TEST(traffic_goes_on_after_an_unmap_is_reported, .only_rucx = true)
{
    enum { UNMAPPED = 1 << 17 };
    char *buffer = zeroed(LARGE);
    ucm_set_external_event(UNMAPPED);
    OK(ucm_test_external_events(UNMAPPED));
    for (int round = 0; round < 2; round++) {
        void *send = ucp_tag_send_nbx(ep, memcpy(buffer, pattern(round), LARGE), LARGE, 1, &plain);
        expect_tag(1, pattern(round), LARGE);
        DONE(send);
        ucm_vm_munmap(buffer, LARGE);
    }
}

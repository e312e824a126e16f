/* Mapping memory, and its keys. */
#include <sys/mman.h>

#include "rig.h"

static ucp_mem_attr_t query(ucp_mem_h memory)
{
    ucp_mem_attr_t attr = {UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_LENGTH |
                           UCP_MEM_ATTR_FIELD_MEM_TYPE};
    OK(ucp_mem_query(memory, &attr));
    EQUAL(attr.mem_type, UCS_MEMORY_TYPE_HOST);
    return attr;
}

/* Each rank writes to the other's window, and finds the other's bytes in its own. */
static void use_and_close(struct window window, size_t length)
{
    barrier();
    OK(ucp_put(ep, pattern(rank), length, window.remote, window.key));
    OK(ucp_ep_flush(ep));
    barrier();
    SAME(window.local, pattern(1 - rank), length);
    close_window(window);
}

/* An address at which nothing is mapped. */
static char *free_address(size_t length)
{
    char *address = mmap(NULL, length, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(address != MAP_FAILED && munmap(address, length) == 0);
    return address;
}

TEST(registered_memory_keeps_its_exact_address)
{
    static char data_of_the_executable[5000];
    char on_the_stack[100], *on_the_heap = malloc(1000);
    struct { char *address; size_t length; } regions[] = {
        {data_of_the_executable + 3, 4500}, {on_the_stack + 1, 7}, {on_the_heap, 1000}};
    for (size_t i = 0; i < COUNT(regions); i++) {
        ucp_mem_h memory = map(regions[i].address, regions[i].length, i ? 0 : UCP_MEM_MAP_NONBLOCK);
        ucp_mem_attr_t attr = query(memory);
        CHECK(attr.address == regions[i].address && attr.length == regions[i].length);
        use_and_close(share(memory), regions[i].length);
    }
    free(on_the_heap);
}

TEST(allocated_memory_takes_advice_and_hints)
{
    for (int has_hint = 0; has_hint < 2; has_hint++) {
        ucp_mem_h memory = map(has_hint ? free_address(LARGE) : NULL, LARGE,
                               UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_NONBLOCK);
        ucp_mem_attr_t attr = query(memory);
        CHECK(attr.address && attr.length >= LARGE);
        ucp_mem_advise_params_t advice = {
            .field_mask = UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS | UCP_MEM_ADVISE_PARAM_FIELD_LENGTH |
                          UCP_MEM_ADVISE_PARAM_FIELD_ADVICE,
            .address = (char *)attr.address + 1,
            .length = LARGE - 1,
            .advice = UCP_MADV_WILLNEED,
        };
        OK(ucp_mem_advise(context, memory, &advice));
        advice.length = attr.length;
        STATUS(ucp_mem_advise(context, memory, &advice), UCS_ERR_INVALID_PARAM);
        logged();
        use_and_close(share(memory), LARGE);
    }
}

/* As OpenSHMEM maps its heap. */
TEST(memory_is_allocated_at_a_fixed_address)
{
    enum { LENGTH = 4 << 20 };
    warm_up(); /* So that nothing else takes the address. */
    char *address = free_address(16 * LENGTH) + 8 * LENGTH;
    address -= (uintptr_t)address % LENGTH;
    for (int again = 0; again < 2; again++) {
        ucp_mem_h memory = map(address, LENGTH, UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED);
        CHECK(query(memory).address == address);
        use_and_close(share(memory), LARGE);
    }
}

TEST(no_memory_at_all_can_be_mapped_and_shared)
{
    for (int variant = 0; variant < 3; variant++) {
        ucp_mem_h memory =
            map(variant == 1 ? zeroed(8) : NULL, 0, variant == 2 ? UCP_MEM_MAP_ALLOCATE : 0);
        EQUAL(query(memory).length, 0);
        struct window window = share(memory);
        DONE(ucp_put_nbx(ep, NULL, 0, window.remote, window.key, &plain));
        DONE(ucp_get_nbx(ep, NULL, 0, window.remote, window.key, &plain));
        close_window(window);
    }
}

TEST(contradictory_mappings_are_refused, .solo = true, .logs = true)
{
    char *page = free_address(8192);
    struct { char *address; unsigned flags; } cases[] = {
        {NULL, 0},
        {NULL, UCP_MEM_MAP_FIXED},
        {NULL, UCP_MEM_MAP_FIXED | UCP_MEM_MAP_ALLOCATE},
        {page, UCP_MEM_MAP_FIXED},
        {page + 8, UCP_MEM_MAP_FIXED | UCP_MEM_MAP_ALLOCATE},
    };
    ucp_mem_h memory;
    for (size_t i = 0; i < COUNT(cases); i++) {
        ucp_mem_map_params_t params = {
            UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                UCP_MEM_MAP_PARAM_FIELD_FLAGS,
            cases[i].address, 4096, cases[i].flags};
        CHECK(ucp_mem_map(context, &params, &memory) < 0);
    }
    ucp_mem_map_params_t no_length = {UCP_MEM_MAP_PARAM_FIELD_ADDRESS, page};
    STATUS(ucp_mem_map(context, &no_length, &memory), UCS_ERR_INVALID_PARAM);
}

TEST(a_packed_handle_is_a_key_and_keys_are_ordered, .only_rucx = true)
{
    struct window first = open_window(64, false), second = open_window(64, true);
    ucp_memh_pack_params_t packing = {0};
    ucp_memh_buffer_release_params_t releasing = {0};
    void *packed;
    size_t length;
    OK(ucp_memh_pack(second.memory, &packing, &packed, &length));
    ucp_rkey_h again;
    OK(ucp_ep_rkey_unpack(ep, exchange(packed, length), &again));
    ucp_memh_buffer_release(packed, &releasing);

    ucp_rkey_compare_params_t params = {0};
    int forth, back;
    OK(ucp_rkey_compare(worker, first.key, first.key, &params, &forth));
    EQUAL(forth, 0);
    OK(ucp_rkey_compare(worker, second.key, again, &params, &forth));
    EQUAL(forth, 0);
    OK(ucp_rkey_compare(worker, first.key, second.key, &params, &forth));
    OK(ucp_rkey_compare(worker, second.key, first.key, &params, &back));
    CHECK(forth && (forth < 0) == (back > 0));
    ucp_rkey_destroy(second.key);
    second.key = again;
    use_and_close(second, 64);
    close_window(first);
}

TEST(allocated_memory_has_a_direct_pointer_only_on_shared_memory)
{
    warm_up();
    struct window window = open_window(4096, true);
    void *pointer;
    ucs_status_t status = ucp_rkey_ptr(window.key, window.remote + 100, &pointer);
    if (on_shm) {
        OK(status);
        memcpy(pointer, pattern(rank), 100);
        barrier();
        SAME(window.local + 100, pattern(1 - rank), 100);
        if (on_rucx) CHECK(ucp_rkey_ptr(window.key, window.remote + LARGE, &pointer) < 0);
    } else {
        CHECK(status < 0);
    }
    logged();
    close_window(window);
}

TEST(a_trial_mapping_is_described, .solo = true)
{
    CONTAINS(PRINTED(ucp_mem_print_info("32768", context, stream)), "32");
    CONTAINS(PRINTED(ucp_mem_print_info("1m,host", context, stream)), on_rucx ? "1048576" : "1M");
}

TEST(a_key_allows_only_its_bounds_and_rights, .only_rucx = true, .logs = true)
{
    for (int allocate = 0; allocate < 2; allocate++) {
        struct window window = open_window(4096, allocate);
        char word[8];
        CHECK(ucp_put(ep, pattern(0), 8, window.remote + 4092, window.key) < 0);
        CHECK(ucp_get(ep, word, 8, window.remote - 1, window.key) < 0);
        CHECK(ucp_atomic_add64(ep, 1, window.remote + 4096, window.key) < 0);
        CHECK(ucp_atomic_add64(ep, 1, window.remote + 4, window.key) < 0);
        OK(ucp_ep_flush(ep));
        barrier();
        SAME(window.local, zeroed(4096), 4096);
        close_window(window);
    }

    ucp_mem_map_params_t params = {
        UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_PROT,
        (void *)pattern(0), 64, .prot = UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_REMOTE_READ};
    ucp_mem_h memory;
    OK(ucp_mem_map(context, &params, &memory));
    struct window window = share(memory);
    char *bytes = zeroed(64);
    CHECK(ucp_put(ep, bytes, 64, window.remote, window.key) < 0);
    OK(ucp_get(ep, bytes, 64, window.remote, window.key));
    SAME(bytes, pattern(0), 64);
    close_window(window);
}

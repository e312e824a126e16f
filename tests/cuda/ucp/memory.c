/* How the library learns the type of memory, and how it maps and allocates it. */
#include "../cuda_model.h"
#include "rig.h"

static ucp_mem_attr_t query(ucp_mem_h memh) {
    ucp_mem_attr_t attr = {.field_mask =
                               UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_LENGTH | UCP_MEM_ATTR_FIELD_MEM_TYPE};
    OK(ucp_mem_query(memh, &attr));
    return attr;
}

TEST(memory_types_of_the_context) {
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    OK(ucp_context_query(context, &attr));
    for (enum kind kind = 0; kind < KINDS; kind++) CHECK(attr.memory_types >> memory_type(kind) & 1);
    CHECK(!(attr.memory_types >> UCS_MEMORY_TYPE_ROCM & 1));
}

TEST(memory_type_in_the_request) {
    EACH_TRIAL(trial) {
        ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE,
                                     .memory_type = memory_type(trial.kind)};
        transfer(reused_buffer(trial.kind, trial.length), trial.seed, &param);
    }
}

TEST(memory_type_left_unknown) {
    EACH_TRIAL(trial) {
        ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE,
                                     .memory_type = UCS_MEMORY_TYPE_UNKNOWN};
        transfer(reused_buffer(trial.kind, trial.length), trial.seed, &param);
    }
}

TEST(memory_type_in_the_handle) {
    ucp_mem_h handles[KINDS];
    for (enum kind kind = 0; kind < KINDS; kind++) handles[kind] = map(reused_buffer(kind, LARGE));
    EACH_TRIAL(trial) {
        ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH, .memh = handles[trial.kind]};
        transfer(reused_buffer(trial.kind, trial.length), trial.seed, &param);
    }
    for (enum kind kind = 0; kind < KINDS; kind++) OK(ucp_mem_unmap(context, handles[kind]));
}

TEST(memory_mapped) {
    for (unsigned round = 0; round < 2 * KINDS; round++) {
        struct buffer buffer = new_buffer(round / 2, 100003);
        ucp_mem_map_params_t params = {
            .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                          (round % 2 ? UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE : 0),
            .address = buffer.data,
            .length = buffer.length,
            .memory_type = memory_type(buffer.kind)};
        ucp_mem_h memh;
        OK(ucp_mem_map(context, &params, &memh));
        ucp_mem_attr_t attr = query(memh);
        EQUAL(attr.mem_type, memory_type(buffer.kind));
        CHECK((char *)attr.address <= buffer.data && buffer.data + buffer.length <= (char *)attr.address + attr.length);
        OK(ucp_mem_unmap(context, memh));
        verify_bytes(buffer, "", 0);
        free_buffer(buffer);
    }
}

/* The driver's own view of an address. */
static enum kind kind_at(void *address) {
    unsigned type = 0, managed = 0;
    CUpointer_attribute attributes[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED};
    OK(cuPointerGetAttributes(2, attributes, (void *[]){&type, &managed}, address));
    return managed ? MANAGED : type == CU_MEMORYTYPE_DEVICE ? DEVICE : HOST;
}

TEST(memory_allocated) {
    enum { LENGTH = 600011 };
    for (enum kind kind = HOST; kind <= MANAGED; kind++) {
        ucp_mem_map_params_t params = {
            .field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS |
                          UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
            .length = LENGTH,
            .flags = UCP_MEM_MAP_ALLOCATE,
            .memory_type = memory_type(kind)};
        ucp_mem_h memh = NULL;
        ucp_mem_attr_t attr = {0};
        struct buffer buffer = reused_buffer(HOST, LENGTH);
        if (rank == 1) {
            OK(ucp_mem_map(context, &params, &memh));
            attr = query(memh);
            EQUAL(attr.mem_type, memory_type(kind));
            EQUAL(kind_at(attr.address), kind);
            CHECK(attr.length >= LENGTH);
        }
        struct region region = share(memh, attr.address);
        if (rank == 0) OK(flushed(ucp_put_nbx(ep, pattern(kind), LENGTH, region.address, region.rkey, &plain)));
        barrier();
        if (rank == 1) {
            OK(cuMemcpy(buffer.data, attr.address, LENGTH));
            verify(buffer, kind);
        }
        withdraw(region);
        if (rank == 1) EQUAL(kind_at(attr.address), HOST);
    }
}

/* The stand-in gives the same address to each allocation, whatever its kind. A real driver often does. */
TEST(memory_freed_and_allocated_again) {
    static const enum kind kinds[] = {DEVICE, DEVICE, PINNED, DEVICE, MANAGED, DEVICE};
    static const size_t lengths[] = {8, 600011};
    int repeats = 0;
    char *previous = NULL;
    for (unsigned seed = 0; seed < COUNT(kinds) * COUNT(lengths); seed++) {
        snprintf(situation, sizeof situation, "round %u", seed);
        struct buffer buffer = new_buffer(kinds[seed % COUNT(kinds)], lengths[seed / COUNT(kinds)]);
        repeats += buffer.data == previous;
        previous = buffer.data;
        transfer(buffer, seed, &plain);
        free_buffer(buffer);
    }
    if (cuda_model_usage) CHECK(repeats > 0);
}

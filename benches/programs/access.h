// Remote accesses as a transfer library issues them.
//
//     order:  unpack|scattered_get|scattered_put  reused  BYTES  MICROSECONDS
//     answer: as in workload.h, for one key or one access
//
// `unpack` unpacks and destroys the key of a region that the peer has allocated. The others issue many
// accesses in a scattered order to a region that the peer has registered, and then one flush.

enum { ACCESSES = 100000, SCATTERING = 7919 };
static ucp_rkey_h access_key;
static uint64_t access_address;

static void scatter(struct order order, bool whole) {
    for (size_t i = 0; whole && i < ACCESSES; i++)
        fill(out.memory + i * order.size, order.size, order.pattern == SCATTERED_PUT ? 1 + i : 0, true);
    for (size_t i = 0; i < ACCESSES; i++) {
        size_t offset = i * SCATTERING % ACCESSES * order.size;
        request started = order.pattern == SCATTERED_PUT
                              ? ucp_put_nbx(ep, out.memory + offset, order.size, access_address + offset, access_key, &plain)
                              : ucp_get_nbx(ep, out.memory + offset, order.size, access_address + offset, access_key, &plain);
        need(!UCS_PTR_IS_ERR(started), "start an access");
        if (started) ucp_request_free(started);
    }
    finish(ucp_ep_flush_nbx(ep, &plain));
}

static double run_accesses(struct order order, long count, bool whole) {
    bool is_checked = whole && order.pattern != UNPACK, is_put = order.pattern == SCATTERED_PUT;
    for (size_t i = 0; is_checked && rank == 1 && i < ACCESSES; i++)
        fill(out.memory + i * order.size, order.size, is_put ? 0 : 1 + i, true);
    meet();
    double start = now();
    while (rank == 0 && count--) {
        ucp_rkey_h unpacked;
        if (order.pattern != UNPACK) {
            scatter(order, whole);
            continue;
        }
        need(ucp_ep_rkey_unpack(ep, board->notes[1][KEY], &unpacked) == UCS_OK, "unpack a key");
        ucp_rkey_destroy(unpacked);
    }
    meet();
    double nanos = now() - start;
    for (size_t i = 0; is_checked && rank == is_put && i < ACCESSES; i++)
        check(out.memory + i * order.size, order.size, 1 + i, true);
    return nanos;
}

static void measure_accesses(struct order order) {
    need(order.pattern >= UNPACK, "take that pattern: see the first lines of access.h");
    need(order.size % 8 == 0 && (order.size <= PAGE || order.pattern == UNPACK), "take that size: an access has 8 B to 4 KiB");
    size_t length = order.pattern == UNPACK ? order.size : ACCESSES * order.size, packed_length;
    reserve(&out, length);
    ucp_mem_map_params_t range = {UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                  .address = out.memory, .length = length};
    if (order.pattern == UNPACK) range.address = NULL, range.flags = UCP_MEM_MAP_ALLOCATE;
    ucp_mem_h region;
    void *packed;
    need(ucp_mem_map(context, &range, &region) == UCS_OK, "make a region");
    need(ucp_rkey_pack(context, region, &packed, &packed_length) == UCS_OK, "pack a key");
    publish(KEY, packed, packed_length);
    publish(ADDRESS, &out.memory, sizeof out.memory);
    ucp_rkey_buffer_release(packed);
    meet();
    memcpy(&access_address, board->notes[!rank][ADDRESS], sizeof access_address);
    if (order.pattern != UNPACK) need(ucp_ep_rkey_unpack(ep, board->notes[!rank][KEY], &access_key) == UCS_OK, "unpack a key");
    time_batches(order, run_accesses, order.pattern == UNPACK ? 1 : ACCESSES);
    if (order.pattern != UNPACK) ucp_rkey_destroy(access_key);
    meet();
    ucp_mem_unmap(context, region);
}

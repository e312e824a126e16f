//! The transport contract, checked on every transport through the public API, between two processes.
//!
//! A test asks the lane what it can do, and where it lacks something, checks that it says so. A
//! transport that the machine cannot run is passed over, unless the variable `CI` is set. The
//! tests of RDMA are ignored unless they are asked for, and then fail without a device. They use
//! those that `RUCX_TEST_RDMA` names as `UCX_NET_DEVICES` would, or else all.
#![cfg(not(loom))]

mod adapters;
mod connections;
mod control;
mod datagrams;
mod departures;
mod dynamic;
mod fabrics;
mod failover;
mod flow;
mod listeners;
mod memory;
mod messages;
mod repair;
mod rig;
mod secrets;
mod strangers;
mod users;
mod wakeup;

/// Makes a test of each function of each topic. One that is not listed is reported as dead code.
macro_rules! tests {
    (#[$mark:meta] $transport:ident $($topic:ident: [$($test:ident,)*])*) => {
        $(mod $topic {
            $(#[test]
            #[$mark]
            fn $test() {
                let transport = crate::rig::Transport::$transport;
                crate::rig::run(transport, module_path!(), stringify!($test), crate::$topic::$test);
            })*
        })*
    };
}

macro_rules! contract {
    ($transport:ident) => {
        contract!(
            #[cfg(test)]
            $transport
        );
    };
    (#[$mark:meta] $transport:ident) => {
        tests! { #[$mark] $transport
            messages: [
                short_messages_of_every_boundary_length_arrive,
                copied_messages_of_every_boundary_length_arrive_at_each_pace,
                a_message_is_as_long_as_what_was_packed_and_is_refused_if_that_does_not_fit,
                inline_sends_keep_their_place_among_the_others,
                zero_copy_messages_of_every_boundary_length_arrive,
                a_payload_without_a_place_is_skipped,
                a_detached_payload_may_be_overwritten,
                mixed_traffic_flows_both_ways_at_once,
                a_lane_that_fell_quiet_and_was_trimmed_goes_on,
            ]
            flow: [
                a_pause_leaves_the_other_messages_for_later,
                a_full_lane_refuses_without_effect_and_recovers,
                the_first_message_of_a_burst_goes_at_once,
                done_messages_arrive_although_the_sender_never_progresses_again,
                a_send_that_completed_behind_the_workers_back_keeps_it_awake,
                a_flush_does_not_need_the_peer_to_progress,
                flushed_messages_outlive_their_sender,
            ]
            departures: [
                an_exit_loses_no_done_message_to_a_peer_that_does_not_progress,
                an_exit_loses_no_done_message_to_a_peer_that_progresses,
                a_dropped_worker_loses_no_done_message,
                an_exit_handler_can_still_send,
                the_exit_of_a_forked_child_leaves_the_connection_alone,
                an_exit_does_not_wait_for_good_for_a_stopped_peer,
            ]
            memory: [
                put_and_get_move_exactly_their_bytes,
                registered_memory_is_reached_only_by_lanes_that_say_so,
                an_access_out_of_bounds_fails_and_touches_nothing,
                a_key_allows_only_what_its_owner_granted,
                the_key_of_a_freed_region_reaches_nothing,
                each_atomic_gives_the_old_value_and_changes_only_its_word,
                atomics_are_atomic_with_those_of_the_owner,
                a_put_after_a_fence_is_never_seen_before_an_earlier_one,
                the_control_words_start_as_zeros_and_show_each_side_the_others_words,
            ]
            wakeup: [
                a_worker_made_without_wakeup_cannot_sleep,
                a_message_wakes_its_receiver,
                a_new_connection_wakes_both_sides,
                the_waker_ends_or_prevents_a_sleep,
                a_sleep_ends_at_its_limit,
                the_death_of_a_peer_wakes_once,
                no_wakeup_is_lost_in_many_round_trips,
                room_wakes_a_sender_that_was_refused,
            ]
            connections: [
                a_connection_has_the_chosen_lane_and_names_its_peer,
                a_peer_need_not_progress_to_be_connected_to,
                simultaneous_connects_give_one_connection_and_one_grant,
                each_side_learns_what_the_other_granted_in_the_handshake,
                a_worker_connects_to_itself,
                a_disconnect_comes_after_the_last_message_and_allows_a_new_connection,
                a_peer_need_not_progress_to_be_connected_to_again,
                a_killed_peer_is_reported_and_others_are_still_served,
                a_worker_that_was_dropped_cannot_be_reached,
                ended_connections_leave_no_descriptor_or_mapping,
                a_dropped_context_leaves_no_descriptor_or_mapping,
            ]
            listeners: [
                an_accepted_client_is_connected,
                a_rejected_client_is_told_and_may_call_again,
                a_port_can_be_bound_again_at_once_but_not_twice,
                a_call_to_a_port_without_a_listener_is_refused,
            ]
        }
    };
}

macro_rules! tcp {
    ($transport:ident) => {
        contract!($transport);
        tests! { #[cfg(test)] $transport
            repair: [
                traffic_both_ways_survives_many_breaks,
                done_messages_are_replayed_while_the_sender_does_not_progress,
                sleepers_finish_a_zero_copy_message_across_a_break,
                a_peer_that_breaks_the_framing_is_dropped,
                acknowledgements_do_not_use_up_the_room_for_messages,
            ]
            secrets: [
                no_secret_crosses_the_wire_and_a_replay_gets_nowhere,
                no_secret_crosses_the_wire_between_a_listener_and_its_client,
            ]
            strangers: [
                garbage_is_dropped_without_a_word,
                another_wire_version_is_told_why_it_is_dropped,
                a_wrong_secret_makes_no_connection,
                silent_strangers_are_bounded_and_hold_nobody_up,
            ]
        }
    };
}

macro_rules! rdma {
    ($transport:ident) => {
        contract!(
            #[ignore = "it needs an RDMA device"]
            $transport
        );
        tests! { #[ignore = "it needs an RDMA device"] $transport
            adapters: [
                a_refused_key_costs_no_message_and_no_other_put,
                a_dead_key_does_not_reach_the_next_region_at_its_address,
                a_dead_key_does_not_read_a_buffer_that_is_exposed_again,
                exposed_memory_can_be_read_until_it_is_revoked,
                a_constant_can_be_sent_and_put,
                detaching_waits_for_the_adapter,
                many_peers_share_the_receive_buffers,
                a_lane_stands_in_for_tcp_which_serves_when_it_cannot_open,
                messages_go_on_past_the_wrap_of_their_counters,
            ]
        }
    };
}

/// For the transports that have a control connection, with further tests if they cross the network.
macro_rules! control {
    (#[$mark:meta] $transport:ident $($remote:ident)*) => {
        tests! { #[$mark] $transport
            control: [
                the_end_of_a_session_or_a_worker_leaves_the_others,
                the_death_of_a_process_ends_all_its_sessions,
                $($remote,)*
            ]
        }
    };
}

macro_rules! failover {
    ($transport:ident) => {
        tests! { #[ignore = "it needs the adapter model"] $transport
            failover: [
                traffic_both_ways_survives_a_fault_at_any_moment,
                it_survives_a_port_that_goes_down,
                it_survives_an_adapter_that_dies,
                done_messages_are_replayed_while_the_sender_does_not_progress,
                what_has_arrived_unacknowledged_is_delivered_once,
                sleepers_finish_a_zero_copy_message_that_was_cut_off,
                a_flush_that_a_fault_interrupts_covers_the_replay,
                a_worker_that_is_dropped_during_the_move_loses_no_done_message,
                puts_that_were_reported_done_are_given_back_before_their_flush,
                that_flush_fails_if_nobody_takes_them,
                an_atomic_counts_as_not_executed_only_behind_a_refused_write,
                a_peer_that_dies_during_the_move_is_reported_once,
                a_goodbye_does_not_count_at_an_adapter_that_has_died,
                a_connection_does_not_end_before_its_late_completions,
                without_failover_both_sides_are_told,
                what_is_kept_for_peers_that_do_not_progress_holds_up_no_other,
            ]
        }
    };
}

/// Makes a test of each function, on its transport and on a model with its options.
macro_rules! fabrics {
    ($topic:ident $($test:ident: $transport:ident $options:literal,)*) => {
        mod $topic {
            $(#[test]
            #[ignore = "it needs the adapter model"]
            fn $test() {
                let (transport, name) = (crate::rig::Transport::$transport, stringify!($test));
                crate::rig::run_on($options, transport, (module_path!(), name), crate::$topic::$test);
            })*
        }
    };
}

mod loopback {
    contract!(Loopback);
}

mod shm {
    contract!(Shm);
    control!(
        #[cfg(test)]
        Shm
    );

    tests! { #[cfg(test)] Shm
        users: [
            a_peer_of_another_user_maps_nothing,
        ]
    }
}

mod cma {
    contract!(Cma);
    control!(
        #[cfg(test)]
        Cma
    );

    tests! { #[cfg(test)] Cma
        users: [
            a_peer_of_another_user_gets_no_lane_whatever_its_privileges,
        ]
    }
}

mod tcp4 {
    tcp!(Tcp4);
}

mod tcp6 {
    tcp!(Tcp6);
}

mod rc_verbs {
    rdma!(RcVerbs);
    control!(#[ignore = "it needs an RDMA device"] RcVerbs a_broken_control_connection_is_replaced_and_ends_nothing a_peer_that_exits_without_using_its_lane_has_left_in_good_order);
}

mod rc_verbs_bare {
    rdma!(RcVerbsBare);
}

mod rc_mlx5 {
    rdma!(RcMlx5);
    control!(#[ignore = "it needs an RDMA device"] RcMlx5 a_broken_control_connection_is_replaced_and_ends_nothing a_peer_that_exits_without_using_its_lane_has_left_in_good_order);
}

mod rc_mlx5_plain {
    rdma!(RcMlx5Plain);
}

mod dc_mlx5 {
    rdma!(DcMlx5);

    tests! { #[ignore = "it needs an RDMA device"] DcMlx5
        dynamic: [
            greedy_senders_take_turns_with_few_initiators,
            a_dead_peer_costs_those_that_share_its_initiator_nothing,
            a_busy_receiver_keeps_its_lane_and_holds_up_no_other,
            an_idle_lane_has_no_socket_and_goes_on_where_it_was,
            a_stopped_peer_is_not_taken_for_dead,
            it_is_chosen_from_a_job_size_upward,
        ]
    }
}

/// These inject faults, so their names must not match a filter for a transport.
mod dc_mlx5_plain {
    rdma!(DcMlx5Plain);
}

mod ud_verbs {
    contract!(
        #[ignore = "it needs an RDMA device"]
        UdVerbs
    );
}

mod model {
    fabrics! { fabrics
        roce_takes_class_106_unless_the_port_has_another: RcVerbs
            "--devices roce --lossless-class 106",
        roce_takes_the_class_of_the_port: DcMlx5
            "--devices roce --lossless-class 160 --port-class 160",
        the_users_class_comes_before_that_of_the_port: RcMlx5
            "--devices roce --lossless-class 0 --port-class 160",
        the_fastest_and_nearest_adapters_are_opened_and_one_of_each_link_layer: RcVerbs
            "--devices ib,ib,ib,ib,ib,ib,ib,ib,ib,ib,ib,roce --slow mlx5_0 --far mlx5_1 --slow mlx5_11",
        infiniband_comes_before_roce_of_the_same_speed: RcVerbs
            "--devices roce,ib",
        a_peer_with_only_the_slower_link_layer_is_reached_on_that: RcMlx5
            "--devices ib,roce --slow mlx5_1",
        a_peer_with_only_the_slower_link_layer_is_reached_by_dc: DcMlx5
            "--devices roce,ib --slow mlx5_1",
        a_link_layer_that_loses_packets_gives_way_and_is_tried_once_by_each_side: RcVerbs
            "--devices ib,roce --slow mlx5_0 --unrouted 127.0.0.2",
        a_second_rail_that_loses_packets_is_tried_once_by_each_side: RcVerbs
            "--devices roce,roce --unrouted 127.0.0.2",
        stalled_peers_leave_room_for_the_completions_of_others: RcMlx5
            "--devices ib",
        a_rail_that_completes_nothing_is_given_up: RcVerbs
            "--devices ib",
        a_lost_rail_is_tried_again_in_silence_until_it_answers: RcMlx5
            "--devices ib",
        a_trial_that_gets_no_answer_holds_up_nothing: RcVerbs
            "--devices ib",
        no_progress_call_waits_for_a_late_goodbye: DcMlx5
            "--devices ib",
        a_device_that_refuses_so_much_inline_data_is_asked_for_less: RcVerbs
            "--fault fail=create-qp,min-length=128,errno=11",
    }

    fabrics! { datagrams
        a_failed_send_or_receive_costs_only_a_retransmission: UdVerbs "--devices ib",
        a_stopped_peer_is_not_taken_for_dead: UdVerbs "--devices ib",
        each_name_that_ucx_has_selects_it_and_the_default_does_not: UdVerbs "--devices ib",
        rc_connects_over_it_where_it_is_named: RcMlx5 "--devices ib",
        tcp_sets_up_what_it_cannot: RcMlx5 "--devices ib",
        a_large_job_without_dc_keeps_rc_within_a_bound: RcVerbs "--devices ib",
    }

    mod ud {
        tests! { #[ignore = "it needs the adapter model"] UdVerbs
            failover: [
                it_survives_a_port_that_goes_down,
                it_survives_an_adapter_that_dies,
            ]
        }
    }

    mod verbs {
        failover!(RcVerbs);
    }

    /// Without a shared queue, a queue pair that is stopped may still have completions to come.
    mod bare {
        tests! { #[ignore = "it needs the adapter model"] RcVerbsBare
            failover: [
                a_connection_does_not_end_before_its_late_completions,
            ]
        }
    }

    mod mlx5 {
        failover!(RcMlx5);
    }

    mod dc {
        failover!(DcMlx5);

        tests! { #[ignore = "it needs the adapter model"] DcMlx5
            dynamic: [
                each_transport_that_cannot_be_made_leaves_the_next,
                an_aborted_receive_is_posted_again_in_silence,
                a_withdrawn_key_does_not_read_a_buffer_that_is_exposed_again,
            ]
        }
    }
}

/// It takes a good part of its time limit on a busy machine, so it runs only when it is named.
mod crowd {
    fabrics! { datagrams
        a_thousand_peers_take_no_queue_pair_and_no_descriptor: UdVerbs "--devices ib",
    }
}

mod two_rails {
    tests! { #[ignore = "it needs two RDMA ports"] RcVerbs
        adapters: [
            a_long_transfer_is_whole_on_two_rails,
        ]
    }
}

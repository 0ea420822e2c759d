//! Leases that each fit their user's quota, but not together, since one was dormant while the other grew.

use std::cell::Cell;

use telegpu_client::{Client, Reason, Tensor};

use super::{FLOATS_PER_MIB, Site, add_uploaded_one, assert_holds, hold, hold_several, pattern, plus};
use crate::support::{Backend, adder, assert_refused, on_both_backends};

on_both_backends!(busy_leases_that_exceed_the_quota_together_take_turns_and_lose_nothing);

/// Makes two leases of 12 MiB under a quota of 16 MiB.
async fn overcommit(backend: Backend, flags: &str) -> (Site, [(Client, Vec<Tensor>); 2]) {
    let mut site = Site::start(backend, "", &["alice --memory 16MiB"]);
    let first = site.client("alice").await;
    let early = hold_several(&first, 2, 6).await;
    site.restart(flags).await;
    let second = site.client("alice").await;
    let late = hold_several(&second, 2, 6).await;
    (site, [(first, early), (second, late)])
}

/// Neither lease ever counts as idle, so each gets in only through a turn.
async fn busy_leases_that_exceed_the_quota_together_take_turns_and_lose_nothing(backend: Backend) {
    let (_site, leases) = overcommit(backend, "--park-after 1h --memory-wait 200ms").await;
    let rounds = [Cell::new(0), Cell::new(0)];
    let work = async |index: usize| {
        let (gpu, tensors) = &leases[index];
        let graph = gpu.build_graph(&adder()).unwrap();
        while rounds.iter().any(|count| count.get() < 5) {
            for (seed, x) in (0..).zip(tensors) {
                add_uploaded_one(gpu, &graph, x).await;
                assert_holds(&hold(gpu, 2, seed).await.unwrap(), seed).await;
            }
            rounds[index].set(rounds[index].get() + 1);
            assert!(rounds[index].get() < 1000, "one lease keeps the other out: {rounds:?}");
        }
        for (seed, x) in (0..).zip(tensors) {
            let expected = plus(&pattern(2 * FLOATS_PER_MIB, seed), rounds[index].get());
            assert!(x.download().await.unwrap() == expected, "tensor {seed} is wrong");
        }
    };
    tokio::join!(work(0), work(1));
}

#[tokio::test]
async fn a_lease_that_wakes_does_not_cost_its_sibling_a_write() {
    let (_site, [(_, early), (gpu, late)]) = overcommit(Backend::Cpu, "--park-after 50ms").await;
    let graph = gpu.build_graph(&adder()).unwrap();
    add_uploaded_one(&gpu, &graph, &late[0]).await;
    // These two fill the quota to its last byte.
    assert_holds(&early[0], 0).await;
    assert_holds(&early[1], 1).await;
    add_uploaded_one(&gpu, &graph, &late[0]).await;
    assert!(late[0].download().await.unwrap() == plus(&pattern(2 * FLOATS_PER_MIB, 0), 2));
}

#[tokio::test]
async fn taking_turns_lets_no_lease_outgrow_the_quota_and_no_newcomer_in() {
    let (site, [(first, early), (_, late)]) = overcommit(Backend::Cpu, "--park-after 50ms").await;
    assert_holds(&early[0], 0).await;
    assert_refused(hold(&site.client("alice").await, 6, 9).await, Reason::QuotaExceeded, "6.0 MiB");
    assert_refused(hold(&first, 6, 9).await, Reason::QuotaExceeded, "6.0 MiB");
    assert_holds(&early[5], 5).await;
    assert_holds(&late[5], 5).await;
}

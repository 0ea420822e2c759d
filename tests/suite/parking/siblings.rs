//! Leases that each fit their user's quota, but not together, since one was dormant while the other grew.

use std::cell::Cell;

use telegpu_client::{Client, Reason, Tensor};

use super::{FLOATS_PER_MIB, Site, add_uploaded_one, assert_holds, hold, hold_several, pattern, plus};
use crate::support::lab::administer;
use crate::support::{Backend, adder, assert_refused, eventually, on_both_backends};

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
async fn a_lease_that_wakes_may_begin_with_an_upload() {
    let (_site, [(gpu, _early), (second, late)]) = overcommit(Backend::Cpu, "--park-after 50ms").await;
    let _rest_of_quota = hold(&second, 4, 8).await.unwrap();
    assert_holds(&hold(&gpu, 2, 9).await.unwrap(), 9).await;
    assert_holds(&late[0], 0).await;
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

#[tokio::test]
async fn a_lease_keeps_its_room_for_temporaries_although_all_tensors_fit() {
    let mut site = Site::start(Backend::Cpu, "", &["alice --memory 16MiB"]);
    let early = hold(&site.client("alice").await, 7, 1).await.unwrap();
    site.restart("--park-after 50ms").await;
    let gpu = site.client("alice").await;
    let late = hold(&gpu, 7, 2).await.unwrap();
    add_uploaded_one(&gpu, &gpu.build_graph(&adder()).unwrap(), &late).await;
    assert_holds(&early, 1).await;
    assert_holds(&hold(&gpu, 6, 3).await.unwrap(), 3).await;
    assert_holds(&early, 1).await;
}

#[tokio::test]
async fn lowering_the_quota_of_a_running_server_costs_no_write() {
    let trial = async |leases, tensors_each| {
        let site = Site::start(Backend::Cpu, "--park-after 50ms", &["alice"]);
        let mut held = Vec::new();
        for _ in 0..leases {
            let gpu = site.client("alice").await;
            let graph = gpu.build_graph(&adder()).unwrap();
            let tensors = hold_several(&gpu, 2, tensors_each).await;
            add_uploaded_one(&gpu, &graph, &tensors[0]).await;
            held.push((gpu, graph, tensors));
        }
        administer(&site.folder, "user set alice --memory 10MiB --users users.toml");
        let newcomer = site.client("alice").await;
        eventually("the quota holds", async || hold(&newcomer, 11, 0).await.is_err()).await;
        for (gpu, graph, tensors) in &held {
            add_uploaded_one(gpu, graph, &tensors[0]).await;
            assert!(tensors[0].download().await.unwrap() == plus(&pattern(2 * FLOATS_PER_MIB, 0), 2));
            assert_holds(&tensors[2], 2).await;
        }
    };
    tokio::join!(trial(1, 6), trial(1, 5), trial(2, 3));
}

#[tokio::test]
async fn a_refusal_says_if_the_other_leases_could_not_be_parked() {
    let (_site, [(_, early), (_, late)]) =
        overcommit(Backend::Cpu, "--park-after 50ms --park-memory 0 --max-user-disk 12MiB").await;
    assert_holds(&early[0], 0).await;
    assert_holds(&early[1], 1).await;
    assert_refused(early[2].download().await, Reason::QuotaExceeded, "other leases could not be parked");
    assert_holds(&late[5], 5).await;
}

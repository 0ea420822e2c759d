//! A lease whose tensors do not fit together could not use them in one command.

use telegpu_client::DType::F32;
use telegpu_client::{GraphBuilder, Reason};

use super::{FLOATS_PER_MIB, Site, add_uploaded_one, assert_holds, hold, hold_several, pattern, plus};
use crate::support::{Backend, adder, assert_refused, on_both_backends};

on_both_backends!(
    a_lease_does_not_outgrow_the_device_while_it_is_parked,
    a_lease_that_is_too_large_makes_room_for_new_tensors
);

async fn a_lease_does_not_outgrow_the_device_while_it_is_parked(backend: Backend) {
    let site = Site::start(backend, "--device-memory 64MiB --park-idle 1s", &["alice"]);
    let gpu = site.client("alice").await;
    let first = hold(&gpu, 40, 1).await.unwrap();
    site.wait_for_lease("alice", "it is parked", |lease| lease.parked_bytes > 0).await;
    let small = hold(&gpu, 4, 2).await.unwrap();
    assert!(site.leases("alice").await[0].parked_bytes >= first.spec().bytes());
    assert_refused(hold(&gpu, 40, 3).await, Reason::OutOfMemory, "40.0 MiB");
    assert_holds(&first, 1).await;
    assert_holds(&small, 2).await;
}

#[tokio::test]
async fn a_lease_that_was_saved_does_not_outgrow_its_quota() {
    let mut site = Site::start(Backend::Cpu, "", &["alice --memory 16MiB"]);
    let gpu = site.client("alice").await;
    let first = hold(&gpu, 10, 1).await.unwrap();
    site.restart("").await;
    assert_refused(hold(&gpu, 10, 2).await, Reason::QuotaExceeded, "10.0 MiB");
    assert_holds(&first, 1).await;
}

async fn a_lease_that_is_too_large_makes_room_for_new_tensors(backend: Backend) {
    let trial = async |flag| {
        let mut site = Site::start(backend, "", &["alice"]);
        let gpu = site.client("alice").await;
        let graph = gpu.build_graph(&adder()).unwrap();
        let mut tensors = hold_several(&gpu, 2, 12).await;
        site.restart(&format!("{flag} 16MiB")).await;
        // Eight tensors leave no room for the next step, or for the next replacement.
        for (seed, x) in (0..).zip(&tensors) {
            assert_holds(x, seed).await;
            add_uploaded_one(&gpu, &graph, x).await;
        }
        for (seed, x) in (0..).zip(&tensors) {
            assert!(x.download().await.unwrap() == plus(&pattern(2 * FLOATS_PER_MIB, seed), 1));
        }
        for (seed, x) in (20..).zip(&mut tensors) {
            *x = hold(&gpu, 2, seed).await.unwrap();
        }
        for (seed, x) in (20..).zip(&tensors) {
            assert_holds(x, seed).await;
        }
        // Now its tensors fit, but a temporary does not fit beside them.
        tensors.truncate(7);
        for (seed, x) in (20..).zip(&tensors) {
            assert_holds(x, seed).await;
        }
        assert_holds(&hold(&gpu, 6, 1).await.unwrap(), 1).await;
    };
    tokio::join!(trial("--device-memory"), trial("--max-user-memory"));
}

#[tokio::test]
async fn a_lease_that_is_too_large_grows_only_by_what_one_command_can_make() {
    let trial = async |(flag, reason)| {
        let mut site = Site::start(Backend::Cpu, "", &["alice"]);
        let gpu = site.client("alice").await;
        let old = [hold(&gpu, 5, 0).await.unwrap(), hold(&gpu, 5, 1).await.unwrap()];
        site.restart(&format!("{flag} 8MiB")).await;
        let new = hold(&gpu, 6, 2).await.unwrap();
        // This read parks the new tensor, so the device alone would have room for the next.
        assert_holds(&old[0], 0).await;
        assert_refused(hold(&gpu, 3, 3).await, reason, "the lease holds 16.0 MiB already");
        assert_holds(&new, 2).await;
        drop(new);
        assert_holds(&hold(&gpu, 1, 3).await.unwrap(), 3).await;
        assert_holds(&old[1], 1).await;
    };
    tokio::join!(
        trial(("--device-memory", Reason::OutOfMemory)),
        trial(("--max-user-memory", Reason::QuotaExceeded))
    );
}

#[tokio::test]
async fn a_write_whose_tensors_no_longer_fit_the_device_together_fails_and_the_lease_goes_on() {
    let mut site = Site::start(Backend::Cpu, "", &["alice"]);
    let gpu = site.client("alice").await;
    let builder = GraphBuilder::default();
    let total = builder.input("total", F32, ["n"]);
    total.assign(total + builder.input("step", F32, ["n"]));
    let graph = gpu.build_graph(&builder).unwrap();
    let total = hold(&gpu, 5, 1).await.unwrap();
    let step = hold(&gpu, 5, 2).await.unwrap();
    site.restart("--device-memory 8MiB").await;
    let write = graph.launch().input("total", &total).input("step", &step);
    assert_refused(write.await, Reason::OutOfMemory, "take 10.0 MiB together");
    assert_refused(total.download().await, Reason::OutOfMemory, "now holds this error");
    assert_holds(&step, 2).await;
}

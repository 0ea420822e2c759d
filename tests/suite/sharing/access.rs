//! Tokens, roles, and what one user can learn of another.

use std::os::unix::fs::PermissionsExt;

use telegpu_client::DType::F32;
use telegpu_client::{GraphBuilder, Reason};
use telegpu_proto::v1::command::Kind;
use telegpu_proto::v1::lease_service_client::LeaseServiceClient;
use telegpu_proto::v1::{BeginDownload, CloseLeaseRequest};
use tonic::Code;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use super::checked_gemm;
use crate::support::desk::Ran;
use crate::support::lab::{Lab, add_user, administer};
use crate::support::process::{channel, command};
use crate::support::raw::{self, RawLease, call_by_path, checked};
use crate::support::{Backend, assert_refused, counting, eventually, filled, on_both_backends};

on_both_backends!(freed_memory_never_shows_to_its_next_owner);

#[tokio::test]
async fn every_rpc_but_health_is_refused_without_a_valid_token() {
    let lab = Lab::start("cpu", "--log-level trace", &["alice", "gone"]);
    administer(&lab.folder, "user remove gone --users users.toml");
    let sets = [
        telegpu_proto::FILE_DESCRIPTOR_SET,
        tonic_reflection::pb::v1::FILE_DESCRIPTOR_SET,
        tonic_reflection::pb::v1alpha::FILE_DESCRIPTOR_SET,
    ];
    let paths = Vec::from_iter(sets.into_iter().flat_map(telegpu_proto::methods).map(|method| method.path));
    assert!(paths.len() > 20);
    let alice = &lab.tokens["alice"];
    for token in [None, Some("wrong"), Some(&alice[..alice.len() - 1]), Some(&lab.tokens["gone"])] {
        let channel = channel(&lab.daemon.address, token);
        for path in &paths {
            let refusal = call_by_path(&channel, path).await.unwrap_err();
            assert_eq!(
                (refusal.code(), raw::explained(&refusal).reason()),
                (Code::Unauthenticated, Reason::Unauthenticated),
                "{path}"
            );
        }
        HealthClient::new(channel).check(HealthCheckRequest::default()).await.unwrap();
    }
    for path in &paths {
        let code = call_by_path(&lab.channel("alice"), path).await.err().map(|status| status.code());
        assert!(![Some(Code::Unauthenticated), Some(Code::Unimplemented)].contains(&code), "{path}");
    }
    let stored = std::fs::read_to_string(lab.folder.path().join("users.toml")).unwrap();
    assert!(
        lab.tokens
            .values()
            .all(|token| !lab.log().contains(&token[5..30]) && !stored.contains(&token[5..30]))
    );
}

#[tokio::test]
async fn another_users_lease_and_handles_are_not_found() {
    let lab = Lab::start("cpu", "", &["alice", "root --admin"]);
    let hers = RawLease::open_on(lab.channel("alice")).await;
    hers.create(7, &counting(4, 0)).await.unwrap();
    assert_refused(
        RawLease::open_on(lab.channel("root")).await.read(7).await,
        Reason::HandleNotFound,
        "handle 7",
    );

    let borrowed = RawLease { same_host: None, id: hers.id.clone(), channel: lab.channel("root") };
    let close = CloseLeaseRequest { lease_id: hers.id.clone() };
    for outcome in [
        borrowed.read(7).await.map(drop),
        borrowed.create(8, &counting(4, 0)).await,
        borrowed.try_attach().await.map(drop),
        borrowed.upload(1, 0, 4).finish().await,
        checked(LeaseServiceClient::new(lab.channel("root")).close_lease(close).await).map(drop),
    ] {
        assert_refused(outcome, Reason::LeaseNotFound, "no such lease");
    }
    assert_eq!(hers.read(7).await.unwrap(), counting(4, 0));
}

async fn freed_memory_never_shows_to_its_next_owner(backend: Backend) {
    const SIDE: u64 = 512;
    let lab = Lab::start(backend.name(), "", &["alice", "bob"]);
    let (alice, bob, zeros) =
        (lab.client("alice").await, lab.client("bob").await, filled(F32, &[SIDE, SIDE], 0.0));
    let leave_secrets = async || {
        let secrets =
            Vec::from_iter((0..8).map(|_| alice.upload(&filled(F32, &[SIDE, SIDE], 666.0)).unwrap()));
        futures_util::future::try_join_all(secrets.iter().map(|secret| secret.ready())).await.unwrap();
        drop(secrets);
        lab.wait_for_usage("alice", "her memory is free", |usage| usage.memory_bytes == 0).await;
    };
    // These are all the ways to get memory without sending its every byte.
    leave_secrets().await;
    assert_eq!(bob.gemm(filled(F32, &[SIDE, 0], 1.0), filled(F32, &[0, SIDE], 1.0)).await.unwrap(), zeros);
    leave_secrets().await;
    assert_eq!(
        bob.gemm(filled(F32, &[SIDE, 1], 1.0), filled(F32, &[1, SIDE], 1.0)).alpha(0.0).await.unwrap(),
        zeros
    );
    leave_secrets().await;
    let builder = GraphBuilder::default();
    builder.input("nothing", F32, [SIDE, SIDE, 0]).reduce_sum(&[2]).reshape(&[SIDE as i64; 2]).output("y");
    let summed = bob
        .build_graph(&builder)
        .unwrap()
        .launch()
        .input("nothing", filled(F32, &[SIDE, SIDE, 0], 0.0))
        .await;
    assert_eq!(summed.unwrap().get("y").unwrap(), &zeros);
    leave_secrets().await;
    let lease = RawLease::open_on(lab.channel("bob")).await;
    let mut stream = lease.attach().await;
    let upload = stream.send(raw::begin_upload(1, SIDE * SIDE));
    stream.send(raw::read(1));
    assert!(lease.upload(upload, 0, 4 * SIDE * SIDE).chunk(0, &[0; 4]).finish().await.is_err());
    assert_refused(stream.collect::<2>().await[1].clone(), Reason::TransferIncomplete, "");
}

#[tokio::test]
async fn users_come_and_go_without_a_restart_and_a_removed_users_streams_end() {
    let mut lab = Lab::start("cpu", "", &["alice"]);
    let kept = lab.client("alice").await.upload(&counting(4, 0)).unwrap();
    lab.tokens.extend([add_user(&lab.folder, "bob")]);
    let lease = RawLease::open_on(lab.channel("bob")).await;
    let mut stream = lease.attach().await;
    stream.call(raw::create(2, &counting(1000, 0))).await.unwrap();
    stream.send(Kind::BeginDownload(BeginDownload { handle: 2, elements: None }));
    let upload = lease.upload(stream.send(raw::begin_upload(1, 1000)), 0, 4000).chunk(0, &[0; 4]);
    eventually("his upload has its memory", async || lab.device("alice").await.tensors == 3).await;

    administer(&lab.folder, "user remove bob --users users.toml");
    assert_refused(stream.ending().await, Reason::Unauthenticated, "bob was removed");
    assert!(upload.call.await.unwrap().is_err());
    eventually("his memory is back", async || lab.device("alice").await.tensors == 1).await;

    // The same name with a new token is somebody else.
    lab.tokens.extend([add_user(&lab.folder, "bob")]);
    assert_refused(
        RawLease { channel: lab.channel("bob"), ..lease }.read(2).await,
        Reason::LeaseNotFound,
        "no such lease",
    );
    assert_eq!(kept.download().await.unwrap(), counting(4, 0));
}

#[tokio::test]
async fn a_broken_users_file_removes_nobody_and_is_reported() {
    let lab = Lab::start("cpu", "", &["alice"]);
    let (gpu, mut original) = (lab.client("alice").await, String::new());
    lab.edit_users(|text| std::mem::replace(&mut original, text));
    let is_reported = async || {
        lab.connection("alice")
            .server_info()
            .await
            .unwrap()
            .findings
            .iter()
            .any(|finding| finding.code == "RELOAD_FAILED")
    };
    assert!(is_reported().await);
    lab.edit_users(|_| original.clone() + "memroy = \"1GiB\"\n");
    eventually("the log names the line", async || {
        lab.log().contains("users.toml, line 5: unknown field `memroy`")
    })
    .await;
    checked_gemm(&gpu, 1).await.unwrap();
    lab.edit_users(|_| original + "memory = \"1 KiB\"\n");
    assert!(!is_reported().await);
    assert_refused(
        gpu.upload(&counting(1000, 0)).unwrap().ready().await,
        Reason::QuotaExceeded,
        "quota is 1.0 KiB",
    );
}

#[tokio::test]
async fn roles_decide_who_runs_kernels_and_who_ends_leases() {
    let lab = Lab::start("cpu", "", &["alice", "bob --own-kernels", "root --admin"]);
    let private = async |user| lab.options(user).own_kernels(true).connect(&lab.daemon.address).await;
    assert_refused(private("alice").await.map(drop), Reason::PermissionDenied, "own_kernels");
    let his = private("bob").await.unwrap().upload(&counting(256, 0)).unwrap();
    his.ready().await.unwrap();

    assert_eq!(lab.connection("alice").usage().await.unwrap().leases, []);
    let seen = lab.connection("root").usage().await.unwrap().leases.remove(0);
    assert_eq!((seen.user.as_str(), seen.tensor_bytes, seen.own_kernels), ("bob", 1024, true));
    assert_refused(
        lab.connection("alice").end_lease(seen.number).await,
        Reason::LeaseNotFound,
        "only an admin",
    );
    his.download().await.unwrap();
    lab.connection("root").end_lease(seen.number).await.unwrap();
    assert_refused(his.download().await, Reason::LeaseExpired, "ended by root; 1 tensor (1.0 KiB)");
    lab.wait_for_usage("bob", "all of it is back", |usage| usage.memory_bytes + usage.leases == 0).await;
}

#[test]
fn the_user_command_keeps_comments_and_loses_no_concurrent_edit() {
    let folder = tempfile::tempdir().unwrap();
    let (path, (_, token)) =
        (folder.path().join("users.toml"), add_user(&folder, "a.b@lab --memory 8GiB --admin --weight 2"));
    assert!(token.len() > 64 && !token.contains(char::is_whitespace));
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    std::fs::write(&path, format!("# Ask the lab's admin.\n{}", std::fs::read_to_string(&path).unwrap()))
        .unwrap();
    let folder = &folder;
    std::thread::scope(|scope| {
        (0..8).for_each(|number| drop(scope.spawn(move || add_user(folder, &format!("student{number}")))))
    });
    administer(folder, "user remove student3 --users users.toml");
    let [list, _] = administer(folder, "user list --users users.toml");
    assert!(
        list.contains("a.b@lab   2       8.0 GiB     admin\n") && list.matches("student").count() == 7,
        "{list}"
    );
    assert!(std::fs::read_to_string(&path).unwrap().starts_with("# Ask"));

    for (arguments, code, words) in [
        ("add student0", 1, "already"),
        ("remove student3", 1, "no user"),
        ("add a\"b", 2, "letters"),
        ("add eve --memory lots", 2, "such as 512MiB"),
        ("add eve --memory 8", 2, "with its unit"),
        ("add eve --weight 0", 2, "0.01"),
    ] {
        let output =
            command("telegpud").arg("user").args(arguments.split(' ')).arg("--users").arg(&path).output();
        assert_eq!(Ran::from(output.unwrap()).expect(code, words).stdout, "");
    }
}

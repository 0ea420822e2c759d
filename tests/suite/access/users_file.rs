//! Changing the users file under a running server.

use std::io::Write;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, prlimit};
use telegpu_client::{Reason, Transport};
use telegpu_proto::same_host::{
    SameHostRequest, SameHostResponse, read_greeting, socket_path, write_greeting,
};

use super::telegpud;
use crate::sharing::checked_gemm;
use crate::support::lab::{Lab, add_user, administer};
use crate::support::process::signal;
use crate::support::raw::RawLease;
use crate::support::{assert_refused, counting, eventually};

#[tokio::test]
async fn a_users_file_that_is_rewritten_in_two_writes_revokes_nobody() {
    let lab = Lab::start("cpu", "", &["alice", "bob --weight 2"]);
    let path = lab.folder.path().join("users.toml");
    let text = std::fs::read_to_string(&path).unwrap();
    let bob = lab.connection("bob");
    bob.usage().await.unwrap();
    // The file is cut where it is empty, where it lacks a user or a setting of theirs, and where it is malformed.
    for mark in ["version", "[users.bob]", "weight", "ight"] {
        let (first, second) = text.split_at(text.find(mark).unwrap());
        let start = Instant::now();
        let mut file = std::fs::File::create(&path).unwrap();
        file.write_all(first.as_bytes()).unwrap();
        signal(lab.daemon.child.id(), Signal::HUP);
        let finish = async {
            tokio::time::sleep(Duration::from_millis(30)).await;
            file.write_all(second.as_bytes()).unwrap();
            start.elapsed()
        };
        let (usage, gap) = tokio::join!(bob.usage(), finish);
        // A writer that a loaded machine holds up for half a second is rightly taken to have finished.
        if gap >= Duration::from_millis(500) {
            return;
        }
        let weights = Vec::from_iter(usage.unwrap().users.iter().map(|user| user.weight));
        assert_eq!(weights, [1.0, 2.0], "cut before {mark}");
    }
    assert!(!lab.log().contains("keeping the old"), "{}", lab.log());
}

#[test]
fn an_emptied_or_missing_users_file_is_not_started_afresh() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("users.toml");
    for text in ["", "\n"] {
        std::fs::write(&path, text).unwrap();
        assert_eq!(telegpud(&folder, "user add eve --users users.toml").expect(1, "is empty").stdout, "");
        assert_eq!(std::fs::read_to_string(&path).unwrap(), text);
    }
    std::os::unix::fs::symlink("unmounted/users.toml", folder.path().join("link.toml")).unwrap();
    telegpud(&folder, "user add eve --users link.toml").expect(1, "cannot read link.toml");
}

#[tokio::test]
async fn a_users_file_that_a_server_reads_is_not_started_afresh_after_a_move() {
    let Lab { folder, daemon, .. } = Lab::start("cpu", "", &["alice"]);
    let path = folder.path().join("users.toml");
    std::fs::rename(&path, folder.path().join("moved.toml")).unwrap();
    let add = || telegpud(&folder, "user add eve --users ./users.toml");
    assert_eq!(add().expect(1, "a running server still has its users").stdout, "");
    assert!(!path.exists());
    telegpud(&folder, "user add eve --users other.toml").expect(0, "Created");
    drop(daemon);
    add().expect(0, "Created");
}

#[tokio::test]
async fn a_reload_that_failed_for_lack_of_files_is_tried_again() {
    let lab = Lab::start("cpu", "", &["alice", "bob"]);
    let bob = lab.client("bob").await;
    let server = Pid::from_raw(lab.daemon.child.id() as i32);
    let no_files = Rlimit { current: Some(0), ..getrlimit(Resource::Nofile) };
    let usual = prlimit(server, Resource::Nofile, no_files).unwrap();
    administer(&lab.folder, "user remove bob --users users.toml");
    eventually("the reload fails", async || lab.log().contains("Too many open files")).await;
    prlimit(server, Resource::Nofile, usual).unwrap();
    eventually("he is removed", async || checked_gemm(&bob, 1).await.is_err()).await;
    assert_refused(lab.connection("bob").usage().await, Reason::Unauthenticated, "revoked");
}

#[tokio::test]
async fn sighup_reloads_files_that_look_unchanged() {
    let lab = Lab::start_with_tls("cpu", "", "alice");
    signal(lab.daemon.child.id(), Signal::HUP);
    for line in ["reloaded the users", "reloaded the certificate"] {
        eventually(line, async || lab.log().contains(line)).await;
    }
}

#[tokio::test]
async fn a_rotated_token_keeps_settings_and_leases_and_the_old_one_opens_nothing() {
    let mut lab = Lab::start("cpu", "", &["alice --memory 1MiB --weight 2"]);
    let mut lease = RawLease::open_on(lab.channel("alice")).await;
    lease.create(1, &counting(4, 0)).await.unwrap();
    for _ in 0..2 {
        let mut stream = lease.attach().await;
        let old = lab.connection("alice");
        let local = lab.client("alice").await;
        assert_eq!(local.transport(), Transport::SharedMemory);

        let [token, advice] = administer(&lab.folder, "user rotate alice --users users.toml");
        assert!(token.starts_with("tgpu_") && token.lines().count() == 1 && !advice.contains(token.trim()));
        lab.tokens.insert("alice".to_owned(), token.trim().to_owned());
        assert_refused(old.usage().await, Reason::Unauthenticated, "revoked");
        assert_refused(stream.ending().await, Reason::Unauthenticated, "new token");
        eventually("shared memory is closed to it", async || checked_gemm(&local, 1).await.is_err()).await;

        lease.channel = lab.channel("alice");
        assert_eq!(lease.read(1).await.unwrap(), counting(4, 0));
        let usage = lab.usage("alice").await;
        assert_eq!((usage.weight, usage.memory_quota_bytes), (2.0, Some(1 << 20)));
    }

    let offer = lease.same_host.unwrap();
    let mut socket = tokio::net::UnixStream::connect(socket_path(&offer.socket_name)).await.unwrap();
    write_greeting(&mut socket, &SameHostRequest { ticket: offer.ticket, region_bytes: 0 }).await.unwrap();
    let response: SameHostResponse = read_greeting(&mut socket).await.unwrap();
    assert_eq!(response.error_reason, Reason::Unauthenticated.name());
}

#[tokio::test]
async fn a_users_new_settings_apply_to_the_leases_that_they_have() {
    let lab = Lab::start("cpu", "", &["alice --memory 1KiB --weight 2"]);
    let gpu = lab.client("alice").await;
    let kept = gpu.upload(&counting(4, 0)).unwrap();
    kept.ready().await.unwrap();
    administer(&lab.folder, "user set alice --users users.toml --memory 1MiB");
    let usage = lab.usage("alice").await;
    assert_eq!((usage.weight, usage.memory_quota_bytes), (2.0, Some(1 << 20)));
    gpu.upload(&counting(1000, 0)).unwrap().ready().await.unwrap();
    assert_eq!(kept.download().await.unwrap(), counting(4, 0));
}

#[test]
fn user_set_changes_only_what_is_given() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("users.toml");
    add_user(&folder, "ada --admin --memory 1GiB");
    let digest = "0".repeat(64);
    let before = std::fs::read_to_string(&path).unwrap()
        + "# Agreed in May.\nweight = 2 # Until the deadline.\nleases = 3\n"
        + &format!("[users]\nbo = {{ token_sha256 = \"{digest}\", weight = 4 }}\n");
    std::fs::write(&path, &before).unwrap();
    administer(&folder, "user set ada --users users.toml --weight 3 --no-admin --memory default");
    administer(&folder, "user set bo --users users.toml --weight 5");
    let after = before
        .replace("weight = 2", "weight = 3.0")
        .replace("weight = 4", "weight = 5.0")
        .replace("admin = true", "admin = false")
        .replace("memory = \"1GiB\"\n", "");
    assert_eq!(std::fs::read_to_string(&path).unwrap(), after);

    telegpud(&folder, "user set ada --users users.toml").expect(2, "--memory");
    telegpud(&folder, "user set ada --users users.toml --weight 0").expect(2, "0.01");
    telegpud(&folder, "user set eve --users users.toml --admin").expect(1, "no user");
    assert_eq!(telegpud(&folder, "user rotate eve --users users.toml").expect(1, "no user").stdout, "");
    assert_eq!(std::fs::read_to_string(&path).unwrap(), after);
}

#[test]
fn a_token_in_the_wrong_place_is_not_repeated_in_the_error() {
    let folder = tempfile::tempdir().unwrap();
    for line in ["weight = 'tgpu_5ec7e7'", "admin = 'tgpu_5ec7e7'", "tgpu_5ec7e7 = 1"] {
        std::fs::write(folder.path().join("users.toml"), format!("version = 1\n[users.ada]\n{line}\n"))
            .unwrap();
        let error = telegpud(&folder, "user list --users users.toml").expect(1, "line 3").stderr;
        assert!(!error.contains("5ec7e7"), "{error}");
    }
}

//! `telegpud cert`, certificates that change, and what a client says when TLS fails.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use telegpu_client::{Connection, Credentials, Reason};
use tempfile::TempDir;

use super::{mode, set_mode, telegpud};
use crate::support::lab::{Lab, administer};
use crate::support::{Backend, Server, assert_refused, dead_address};

fn files(folder: &TempDir) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = folder.path().read_dir().unwrap().map(|entry| entry.unwrap().path());
    paths.map(|path| (path.clone(), std::fs::read(path).unwrap())).collect()
}

fn connection(lab: &Lab, host: &str, authority: &str) -> Connection {
    let authority = std::fs::read_to_string(lab.folder.path().join(authority)).unwrap();
    let credentials = Credentials::default().token(lab.tokens["alice"].clone()).authority(authority);
    Connection::with(&format!("https://{}", lab.daemon.address.replace("127.0.0.1", host)), &credentials)
        .unwrap()
}

#[test]
fn cert_replaces_no_key_or_certificate_that_it_did_not_make() {
    let foreign = rcgen::generate_simple_self_signed(["gpu.example".to_owned()]).unwrap();
    let key = foreign.signing_key.serialize_pem();
    let certificate = foreign.cert.pem();
    for (arguments, planted) in [
        ("cert gpu.example", vec![("server-key.pem", &key)]),
        ("cert gpu.example", vec![("server.pem", &certificate)]),
        ("cert gpu.example", vec![("server-key.pem", &key), ("server.pem", &certificate)]),
        ("cert gpu.example", vec![("ca-key.pem", &key)]),
        ("cert --client ada", vec![("client-ada-key.pem", &key)]),
    ] {
        for has_run_before in [false, true] {
            let folder = tempfile::tempdir().unwrap();
            if has_run_before {
                administer(&folder, arguments);
            }
            for (name, text) in &planted {
                std::fs::write(folder.path().join(name), text).unwrap();
            }
            let before = files(&folder);
            telegpud(&folder, arguments).expect(1, planted[0].0).expect(1, "--dir");
            assert!(files(&folder) == before, "{arguments} changed a file");
        }
    }
}

#[test]
fn a_renewal_loses_no_block_that_was_appended() {
    for (name, appended) in [("server.pem", "ca.pem"), ("server-key.pem", "ca-key.pem")] {
        let folder = tempfile::tempdir().unwrap();
        administer(&folder, "cert gpu.example");
        let joined = [name, appended].map(|part| std::fs::read(folder.path().join(part)).unwrap()).concat();
        std::fs::write(folder.path().join(name), joined).unwrap();
        let before = files(&folder);
        telegpud(&folder, "cert gpu.example").expect(1, &format!("{name} has 2 PEM blocks"));
        assert!(files(&folder) == before, "{name} was changed");
    }
}

#[test]
fn a_renewed_key_is_never_readable_by_every_account() {
    let folder = tempfile::tempdir().unwrap();
    let key = folder.path().join("server-key.pem");
    administer(&folder, "cert gpu.example");
    assert_eq!([mode(&key), mode(&folder.path().join("ca-key.pem"))], [0o600; 2]);
    for (before, after) in [(0o644, 0o600), (0o640, 0o640)] {
        set_mode(&key, before);
        administer(&folder, "cert gpu.example");
        assert_eq!(mode(&key), after);
    }
}

#[tokio::test]
async fn a_renewal_keeps_the_names_that_it_does_not_repeat() {
    let lab = Lab::start_with_tls("cpu", "", "alice");
    administer(&lab.folder, "cert localhost ::1 *.lab.example");
    let [_, advice] = administer(&lab.folder, "cert gpu.example LOCALHOST");
    assert!(
        advice.contains("gpu.example, LOCALHOST, ::1, *.lab.example, 127.0.0.1 and no other"),
        "{advice}"
    );
    for host in ["127.0.0.1", "localhost"] {
        connection(&lab, host, "ca.pem").server_info().await.unwrap();
    }
}

#[tokio::test]
async fn authorities_that_are_rewritten_in_two_writes_turn_nobody_away() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("clients.pem");
    for arguments in ["cert 127.0.0.1", "cert --client ada --dir first", "cert --client bo --dir second"] {
        administer(&folder, arguments);
    }
    let [first, second] =
        ["first", "second"].map(|name| std::fs::read(folder.path().join(name).join("ca.pem")).unwrap());
    std::fs::write(&path, [&first[..], &second].concat()).unwrap();
    let pems =
        ["ca.pem", "second/client-bo.pem", "second/client-bo-key.pem"].map(|name| folder.path().join(name));
    let flags = "--tls-cert server.pem --tls-key server-key.pem --tls-client-ca clients.pem";
    let lab = Lab::start_in(folder, "cpu", flags, &["bo"]);
    let credentials = Credentials::of_files(pems.each_ref().map(|pem| Some(pem.as_path()))).unwrap();
    let address = format!("https://{}", lab.daemon.address);
    let bo = Connection::with(&address, &credentials.token(lab.tokens["bo"].clone())).unwrap();

    let start = Instant::now();
    let mut file = std::fs::File::create(&path).unwrap();
    file.write_all(&first).unwrap();
    let finish = async {
        tokio::time::sleep(Duration::from_millis(100)).await;
        file.write_all(&second).unwrap();
        start.elapsed()
    };
    let (answer, gap) = tokio::join!(bo.server_info(), finish);
    // A writer that a loaded machine holds up for half a second is rightly taken to have finished.
    if gap < Duration::from_millis(500) {
        answer.unwrap();
    }
}

#[tokio::test]
async fn a_failed_call_names_the_scheme_or_the_certificate_that_is_at_fault() {
    let lab = Lab::start_with_tls("cpu", "", "alice");
    administer(&lab.folder, "cert 127.0.0.1 --dir other");
    let unrelated = rcgen::generate_simple_self_signed(["gpu.example".to_owned()]).unwrap();
    std::fs::write(lab.folder.path().join("unrelated.pem"), unrelated.cert.pem()).unwrap();
    let plain = Server::start(Backend::Cpu, "");
    let secure_to_plain = Credentials::default().authority(unrelated.cert.pem());
    let (_taken, nobody) = dead_address();
    for (connection, words) in [
        (lab.connection("alice"), format!("write https://{}", lab.daemon.address)),
        (connection(&lab, "127.0.0.1", "unrelated.pem"), "--ca".to_owned()),
        (connection(&lab, "127.0.0.1", "other/ca.pem"), "--ca".to_owned()),
        (connection(&lab, "localhost", "ca.pem"), "names that its certificate lists".to_owned()),
        (
            Connection::with(&format!("https://{}", plain.address()), &secure_to_plain).unwrap(),
            format!("write http://{}", plain.address()),
        ),
        (Connection::new(&nobody).unwrap(), "telegpud is running".to_owned()),
    ] {
        assert_refused(connection.server_info().await, Reason::Unreachable, &words);
    }
    let opened = lab.options("alice").connect(&lab.daemon.address).await;
    assert_refused(opened.map(drop), Reason::Unreachable, "write https://");
}

//! Peers and runtimes that do not behave.

use futures_util::future::join_all;
use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair, date_time_ymd};
use telegpu_client::{Client, Connection, Credentials, Reason};
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio::runtime::Runtime;

use crate::support::lab::Lab;
use crate::support::{Backend, Frozen, Server, assert_refused, counting};

#[test]
fn a_client_whose_runtime_has_gone_says_so_and_can_reopen() {
    let [first, second] = [(); 2].map(|()| Runtime::new().unwrap());
    let server = second.block_on(async { Server::start(Backend::Cpu, "") });
    let gpu = first.block_on(Client::connect(server.address())).unwrap();
    let x = gpu.upload(&counting(4, 0)).unwrap();
    drop(first);
    second.block_on(async {
        assert!(assert_refused(x.download().await, Reason::Unreachable, "runtime").is_lease_lost());
        assert_refused(gpu.connection().devices().await, Reason::Unreachable, "runtime");
        gpu.reopen().await.unwrap();
        assert_eq!(gpu.upload(&counting(4, 1)).unwrap().download().await.unwrap(), counting(4, 1));
    });
}

#[tokio::test]
async fn a_handshake_with_a_frozen_server_ends_for_all_who_wait() {
    let lab = Lab::start_with_tls("cpu", "", "ada");
    let authority = std::fs::read_to_string(lab.folder.path().join("ca.pem")).unwrap();
    let address = format!("https://{}", lab.daemon.address);
    let model = Connection::with(&address, &Credentials::default().authority(authority)).unwrap().model("m");
    let _frozen = Frozen::new(lab.daemon.child.id());
    // One after another, these would outlast the test.
    let calls = join_all((0..100).map(|_| model.infer().into_future()));
    for outcome in tokio::time::timeout(crate::support::DEADLINE, calls).await.unwrap() {
        assert_refused(outcome, Reason::Unreachable, "no answer in 10s");
    }
}

/// Makes a certificate and its key as `openssl req -x509` does.
fn self_signed(names: &[&str], last_year: i32) -> [String; 2] {
    let mut parameters =
        CertificateParams::new(Vec::from_iter(names.iter().map(|&name| name.to_owned()))).unwrap();
    parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    parameters.not_after = date_time_ymd(last_year, 1, 1);
    let key = KeyPair::generate().unwrap();
    [parameters.self_signed(&key).unwrap().pem(), key.serialize_pem()]
}

#[tokio::test]
async fn a_self_signed_certificate_is_accepted_when_it_is_the_very_one_that_is_trusted() {
    let [client, client_key] = self_signed(&[], 2999);
    let [expired, expired_key] = self_signed(&[], 2001);
    for (names, refusal) in
        [(&["127.0.0.1"][..], None), (&[], None), (&["other.example"], Some("not valid for name"))]
    {
        let folder = TempDir::new().unwrap();
        let [certificate, key] = self_signed(names, 2999);
        for (name, text) in
            [("own.pem", &certificate), ("key.pem", &key), ("clients.pem", &(client.clone() + &expired))]
        {
            std::fs::write(folder.path().join(name), text).unwrap();
        }
        let flags = "--tls-cert own.pem --tls-key key.pem --tls-client-ca clients.pem";
        let lab = Lab::start_in(folder, "cpu", flags, &["ada"]);
        let call = async |authority: &str, identity: &str, key: &str| {
            let credentials = Credentials::default().token(lab.tokens["ada"].clone()).identity(identity, key);
            let address = format!("https://{}", lab.daemon.address);
            Connection::with(&address, &credentials.authority(authority.to_owned()))?.devices().await
        };
        match (call(&certificate, &client, &client_key).await, refusal) {
            (outcome, Some(words)) => drop(assert_refused(outcome, Reason::Unreachable, words)),
            (outcome, None) => drop(outcome.unwrap()),
        }
        let [another, another_key] = self_signed(names, 2999);
        assert_refused(
            call(&another, &client, &client_key).await,
            Reason::Unreachable,
            "invalid peer certificate",
        );
        call(&certificate, &another, &another_key).await.unwrap_err();
        call(&certificate, &expired, &expired_key).await.unwrap_err();
    }
}

#[tokio::test]
async fn a_proxys_error_page_is_not_taken_for_a_reply() {
    for (code, words) in [(503, "no server is available"), (200, "not a telegpu server"), (500, "HTTP 500")] {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let connection = Connection::new(&listener.local_addr().unwrap().to_string()).unwrap();
        tokio::spawn(async move {
            let mut calls = h2::server::handshake(listener.accept().await.unwrap().0).await.unwrap();
            while let Some(Ok((_, mut respond))) = calls.accept().await {
                let page = tonic::codegen::http::Response::builder()
                    .status(code)
                    .header("content-type", "text/html");
                let mut body = respond.send_response(page.body(()).unwrap(), false).unwrap();
                body.send_data("<html>Sorry.</html>".into(), true).unwrap();
            }
        });
        assert_refused(connection.devices().await, Reason::Unreachable, words);
    }
}

//! Tokens, limits and deadlines hold over HTTP as they do over gRPC.

use std::time::Duration;

use serde_json::json;
use tokio::io::AsyncWriteExt;

use super::http::{begin, finish, post, send};
use super::{borrowed, both_models, shop};
use crate::serving::{Jam, lab};
use crate::support::{Backend, eventually, http_get};

const ONE_TEXT: &[u8] = br#"{"inputs": "a"}"#;

#[tokio::test]
async fn every_route_but_health_needs_a_token() {
    let lab = lab(Backend::Cpu, &["ada"], &borrowed(&both_models("")));
    let address = &lab.daemon.address;
    let token = format!("Authorization: Bearer {}\r\n", lab.tokens["ada"]);
    let document = send(address, "GET /openapi.json", &token, b"").await.ok();
    let mut lines = vec!["GET /nothing".to_owned(), "POST /grpc.health.v1.Health/Check".to_owned()];
    for (path, methods) in document["paths"].as_object().unwrap() {
        let method = methods.as_object().unwrap().keys().next().unwrap().to_uppercase();
        lines.push(format!("{method} {}", path.replace("{model}", "e").replace("{version}", "1")));
    }
    let mut open = Vec::new();
    for line in lines {
        let reply = send(address, &line, "", ONE_TEXT).await;
        if reply.status == 200 {
            open.push(line);
            continue;
        }
        assert!(reply.refused(401, "wants a token").head.contains("www-authenticate: Bearer"));
        send(address, &line, "Authorization: Bearer wrong\r\n", ONE_TEXT).await.refused(401, "does not know");
    }
    assert_eq!(open, ["GET /health", "GET /v2/health/live", "GET /v2/health/ready"]);
    send(address, "POST /embed", &token, ONE_TEXT).await.ok();
    send(address, "POST /v2/repository/models/e/unload", &token, b"").await.refused(403, "admin");
    assert!(lab.connection("ada").usage().await.unwrap().users[0].device_time_ns > 0);
}

#[tokio::test]
async fn no_web_page_can_call_a_server_without_users() {
    let shop = shop(Backend::Cpu, "", "");
    let address = shop.server.address();
    for headers in [
        "Origin: https://page.example\r\n",
        "Origin: null\r\n",
        "Origin: http://localhost:3000\r\n",
        "Sec-Fetch-Site: cross-site\r\n",
        "Host: page.example:7171\r\n",
        "Host: localhost.page.example\r\n",
    ] {
        for line in ["POST /embed", "GET /v1/models", "OPTIONS /embed"] {
            let reply = send(address, line, headers, ONE_TEXT).await.refused(403, "web page");
            assert!(!reply.head.contains("access-control"), "{}", reply.head);
        }
    }
    send(address, "POST /embed", "Content-Type: text/plain\r\n", ONE_TEXT)
        .await
        .refused(415, "application/json");
    let as_grpc = "Content-Type: application/grpc\r\n";
    send(address, "POST /telegpu.v1.LeaseService/OpenLease", as_grpc, &[0; 5])
        .await
        .refused(404, "gRPC needs HTTP/2");
    assert_eq!(shop.server.device().await.leases, 0);
    for headers in ["Host: localhost:1\r\n", "Host: [::1]:1\r\n", "Sec-Fetch-Site: none\r\n"] {
        send(address, "POST /embed", headers, ONE_TEXT).await.ok();
    }
}

#[tokio::test]
async fn a_body_past_the_limit_is_refused_however_it_comes() {
    let shop = shop(Backend::Cpu, "--max-message 2MiB", "");
    let address = shop.server.address();
    finish(begin(address, "POST /embed", "", 1 << 40).await).await.refused(413, "2.0 MiB (--max-message)");
    // This caller reads nothing until it has sent everything.
    let large = vec![b' '; 32 << 20];
    send(address, "POST /v1/embeddings", "", &large).await.refused(413, "--max-message");
    let chunked = [b"2000000\r\n", &large[..], b"\r\n0\r\n\r\n"].concat();
    send(address, "POST /embed", "Transfer-Encoding: chunked\r\n", &chunked)
        .await
        .refused(413, "--max-message");
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    std::io::Write::write_all(&mut packed, &large[..3 << 20]).unwrap();
    let gzip = "Content-Encoding: GZIP\r\n";
    send(address, "POST /embed", gzip, &packed.finish().unwrap())
        .await
        .refused(413, "expands past the limit");
    send(address, "POST /embed", gzip, ONE_TEXT).await.refused(422, "damaged");
    send(address, "POST /embed", "Content-Encoding: br\r\n", ONE_TEXT).await.refused(415, "gzip");
    let repeated = json!({"query": "a ".repeat(1000), "texts": vec![""; 2000], "truncate": true});
    post(address, "/rerank", repeated).await.refused(413, "any query or prompt counted for each");
}

#[tokio::test]
async fn slow_senders_are_told_so_and_hold_up_nobody() {
    let shop = shop(Backend::Cpu, "--threads 1 --transfer-timeout 2s", "");
    let address = shop.server.address();
    let mut senders = Vec::new();
    // Together they announce far more than a user's messages may take.
    for _ in 0..20 {
        senders.push(begin(address, "POST /embed", "", 60 << 20).await);
    }
    let large = format!(r#"{{"inputs": "a"{}}}"#, " ".repeat(1 << 20));
    send(address, "POST /embed", "", large.as_bytes()).await.ok();
    for mut sender in senders {
        while tokio::time::timeout(Duration::from_millis(50), sender.peek(&mut [0])).await.is_err() {
            sender.write_all(b" ").await.unwrap();
        }
        finish(sender).await.refused(408, "--transfer-timeout");
    }
}

#[tokio::test]
async fn a_full_queue_a_deadline_and_a_caller_who_leaves() {
    let shop = shop(Backend::Cpu, "--threads 1 --max-queued-commands 4", "instances = 1");
    let address = shop.server.address();
    let mut jam = Jam::start(&shop.connection).await;
    let mut waiting = Vec::new();
    for count in 1..=2 {
        let mut socket = begin(address, "POST /embed", "", ONE_TEXT.len()).await;
        socket.write_all(ONE_TEXT).await.unwrap();
        waiting.push(socket);
        jam.wait_for(2 * count).await;
    }
    let shed = send(address, "POST /embed", "", ONE_TEXT).await.refused(429, "try again");
    assert!(shed.head.contains("retry-after: ") && shed.json["error_type"] == "Overloaded", "{}", shed.head);
    waiting.pop();
    jam.wait_for(2).await;
    send(address, "POST /embed", "grpc-timeout: 50m\r\n", ONE_TEXT).await.refused(504, "deadline");
    drop(jam);
    finish(waiting.remove(0)).await.ok();
}

#[tokio::test]
async fn the_end_of_a_reply_survives_bytes_that_come_after_the_server_has_finished() {
    let mut shop = shop(Backend::Cpu, "--http 127.0.0.1:0", "");
    let monitor = shop.server.daemon.announcement("monitoring on ");
    let body = json!({"model": "e", "inputs": "a ".repeat(8000)}).to_string();
    let mut socket = begin(shop.server.address(), "POST /tokenize", "", body.len()).await;
    socket.write_all(body.as_bytes()).await.unwrap();
    let answered = r#"telegpu_calls_total{method="/tokenize",code="Ok"} 1"#;
    eventually("it is answered", async || http_get(&monitor, "/metrics").contains(answered)).await;
    tokio::time::sleep(Duration::from_millis(100)).await;
    socket.write_all(b"\r\n").await.unwrap();
    assert_eq!(finish(socket).await.ok()[0].as_array().unwrap().len(), 8002);
}

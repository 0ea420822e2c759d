//! What `telegpu top` and `telegpu usage` tell of leases and users.

use serde_json::Value;
use telegpu_client::Reason;

use super::{Site, hold};
use crate::sharing::checked_gemm;
use crate::support::desk::Desk;
use crate::support::{Backend, Server, assert_refused};

fn run(site: &Site, user: &str, arguments: &str) -> String {
    let output = Desk::new(&site.daemon.address)
        .command(arguments)
        .env("TELEGPU_TOKEN", &site.tokens[user])
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[tokio::test]
async fn top_shows_where_a_lease_comes_from_also_after_a_restart() {
    let mut site = Site::start(Backend::Cpu, "", &["alice", "boss --admin"]);
    let connect =
        async |label: &str| site.options("alice").label(label.to_owned()).connect(&site.daemon.address).await;
    assert_refused(connect(&"x".repeat(257)).await.map(drop), Reason::InvalidRequest, "label has 257 bytes");
    let label = "thesis\u{1b}[2J\tΩ\u{202e}";
    let _x = hold(&connect(label).await.unwrap(), 1, 1).await.unwrap();
    site.wait_for_lease("alice", "it has been idle", |lease| lease.idle_ms > 1500).await;
    site.restart("").await;
    site.wait_for_lease("alice", "its client is back", |lease| !lease.saved).await;
    assert!(site.leases("alice").await[0].idle_ms > 1500);

    let top: Value = serde_json::from_str(&run(&site, "boss", "top --json")).unwrap();
    let lease = &top["leases"][0];
    let host = rustix::system::uname().nodename().to_str().unwrap().to_owned();
    let program = std::env::current_exe().unwrap().file_name().unwrap().to_str().unwrap().to_owned();
    assert_eq!([&lease["host"], &lease["program"], &lease["label"]], [&host, &program, label]);
    assert_eq!([&lease["parked_bytes"], &top["users"][0]["parked_bytes"]], [1 << 20; 2]);
    let table = run(&site, "boss", "top");
    let row = table.lines().last().unwrap();
    assert!(
        [&host, &program, "thesis", "Ω"].iter().all(|word| row.contains(word))
            && !table.contains(['\u{1b}', '\u{202e}']),
        "{table}"
    );
}

#[tokio::test]
async fn usage_adds_up_over_restarts_and_only_an_admin_sees_everybodys() {
    let mut site = Site::start(Backend::Cpu, "", &["alice", "bob", "boss --admin"]);
    let mut billed = [0.0; 2];
    for _ in 0..2 {
        for (user, billed) in ["alice", "bob"].into_iter().zip(&mut billed) {
            let gpu = site.client(user).await;
            checked_gemm(&gpu, 1).await.unwrap();
            gpu.close().await.unwrap();
            site.wait_for_usage(user, "it is billed", |usage| usage.device_time_ns > 0).await;
            *billed += site.usage(user).await.device_time_ns as f64 / 1e9;
        }
        site.restart("").await;
    }
    let totals = |user| {
        let report: Value = serde_json::from_str(&run(&site, user, "usage --since 7d --json")).unwrap();
        let total =
            |row: &Value| (row["name"].as_str().unwrap().to_owned(), row["device_seconds"].as_f64().unwrap());
        Vec::from_iter(report["users"].as_array().unwrap().iter().map(total))
    };
    let all = totals("boss");
    assert_eq!(Vec::from_iter(all.iter().map(|(name, _)| name)), ["alice", "bob"]);
    assert!(
        all.iter().zip(billed).all(|((_, seconds), billed)| (seconds - billed).abs() < 1e-9),
        "{all:?} {billed:?}"
    );
    assert_eq!(totals("bob"), all[1..]);

    let csv = run(&site, "alice", "usage --hourly --csv");
    let mut rows = csv::Reader::from_reader(csv.as_bytes());
    assert_eq!(
        rows.headers().unwrap().iter().take(3).collect::<Vec<_>>(),
        ["name", "hour", "device_seconds"]
    );
    let rows = Vec::from_iter(rows.records().map(Result::unwrap));
    assert!(rows.iter().all(|row| &row[0] == "alice" && row[1].ends_with(":00:00Z")), "{csv}");
    assert!((rows.iter().map(|row| row[2].parse::<f64>().unwrap()).sum::<f64>() - billed[0]).abs() < 1e-8);
    assert!(run(&site, "boss", "usage").lines().nth(2).unwrap().starts_with("bob "));
}

#[tokio::test]
async fn periods_that_adjoin_share_no_hour_and_a_bad_one_is_refused() {
    let site = Site::start(Backend::Cpu, "", &["alice"]);
    checked_gemm(&site.client("alice").await, 1).await.unwrap();
    site.wait_for_usage("alice", "it is billed", |usage| usage.device_time_ns > 0).await;
    let hours = |period: &str| {
        let csv = run(&site, "alice", &format!("usage --hourly --csv {period}"));
        Vec::from_iter(csv.lines().skip(1).map(|row| row.split(',').nth(1).unwrap().to_owned()))
    };
    let first = hours("").remove(0);
    let within_it = first.replace(":00:00Z", ":30");
    let with_zone = format!("{within_it}Z");
    let (its_day, _) = first.split_once('T').unwrap();
    let (its_month, _) = its_day.rsplit_once('-').unwrap();
    for border in [&first, &within_it, &with_zone, its_day, its_month, "2h"] {
        assert_eq!(hours(&format!("--since 2020-01-01 --until {border}")), [""; 0]);
        assert_eq!(hours(&format!("--since {border} --until 9999-12-31"))[0], first);
    }
    assert_eq!(hours("--since 500000000000y")[0], first);

    let desk = Desk::new(&site.daemon.address);
    for empty in ["--until 30d", "--since 9999-12-31", "--since 2026-12-01 --until 2026-12-01T00:59"] {
        desk.run(&format!("usage {empty}")).expect(1, "give an earlier --since");
    }
    for unclear in ["01/12/2026", "2026-02-30", "2026-12-01T09:00:00+02:00", "30"] {
        desk.run(&format!("usage --since {unclear}")).expect(2, "a date in UTC");
    }
}

#[tokio::test]
async fn without_a_state_folder_usage_says_that_it_starts_with_the_server() {
    let server = Server::start(Backend::Cpu, "");
    server.assert_computes().await;
    assert!(Desk::new(server.address()).run("usage").expect(0, "no --state").stdout.contains("anonymous"));
}

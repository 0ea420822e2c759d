//! The config file, with variables and flags over it.

use std::process::Stdio;

use telegpu_client::{Connection, Credentials};

use crate::support::desk::{Desk, Ran};
use crate::support::lab::add_user;
use crate::support::process::{Daemon, command};

#[tokio::test]
async fn flags_go_over_variables_and_those_over_the_file() {
    let folder = tempfile::tempdir().unwrap();
    let (path, (_, token)) = (folder.path().join("server.toml"), add_user(&folder, "alice"));
    let text = "\u{feff}# The lab's server\r\nbackend = 'cpu'\r\ndevices = [2, 3]\r\ndevice-memory = \"1.5 GiB\"\r\nusers = \"users.toml\"\r\n\
                max_user_memory = 2_000_000\r\nlease_ttl = \"1h 30min\"\r\ninsecure = false\r\n";
    std::fs::write(&path, text).unwrap();
    for (subcommand, variable, flag, first) in [
        (None, None, None, 2),
        (Some("serve"), Some("4"), None, 4),
        (None, Some("4"), Some("--devices=5"), 5),
    ] {
        let mut telegpud = command("telegpud");
        telegpud
            .args(subcommand)
            .arg("--config")
            .arg(&path)
            .args(flag)
            .envs(variable.map(|value| ("TELEGPU_DEVICES", value)));
        let daemon = Daemon::start(telegpud.stderr(Stdio::null()));
        let connection =
            Connection::with(&daemon.address, &Credentials::default().token(token.clone())).unwrap();
        let (device, user) = (
            connection.devices().await.unwrap().remove(0),
            connection.usage().await.unwrap().users.remove(0),
        );
        assert_eq!((device.index, device.memory.unwrap().total_bytes), (first, 3 << 29));
        assert_eq!((user.name.as_str(), user.memory_quota_bytes), ("alice", Some(2_000_000)));
    }
}

#[test]
fn an_unknown_key_or_a_bad_value_is_named_with_its_line() {
    let desk = Desk::new("");
    for (line, words) in [
        ("max_leaess = 3", "the key \"max_leaess\" is unknown. Did you mean max_leases?"),
        ("[limits]\nmax_leases = 3", "[limits] is unknown: the file has no sections"),
        ("lease_ttl = 5", "lease_ttl = 5: write a time"),
        ("arena = \"lots\"", "arena = \"lots\": write a size"),
        ("arena = 64MiB", "put a size or a time in quotes"),
        ("streams = 0", "streams = 0: write a whole number"),
        ("log_format = \"xml\"", "write one of text, json"),
        ("insecure = \"no\"", "write true or false"),
        ("max-nodes = 1", "max_nodes is set twice"),
        ("version = 2", "upgrade telegpud"),
    ] {
        desk.write("server.toml", format!("listen = \"127.0.0.1:0\"\nmax_nodes = 9\n{line}\n"));
        let output = command("telegpud").arg("--config").arg(desk.path("server.toml")).output().unwrap();
        Ran::from(output).expect(2, "server.toml, line 3: ").expect(2, words);
    }
}

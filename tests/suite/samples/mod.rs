//! Files as each release takes them. Never edit one: a new release adds a folder of its own.

use std::time::UNIX_EPOCH;

use telegpu_client::{Client, Connection, Credentials, DType, GraphDef, Reason};

use crate::support::desk::Desk;
use crate::support::lab::{Lab, administer};
use crate::support::process::{Daemon, command};
use crate::support::raw::{self, RawLease};
use crate::support::{Backend, Server, assert_refused, tensor};

#[tokio::test]
async fn the_config_and_the_users_file_of_0_1_still_serve() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    std::fs::write(path("telegpud.toml"), include_str!("0.1/telegpud.toml")).unwrap();
    std::fs::write(path("users.toml"), include_str!("0.1/users.toml")).unwrap();
    std::fs::create_dir(path("models")).unwrap();
    administer(&folder, "cert 127.0.0.1");
    administer(&folder, "cert --client laptop");
    let daemon = Daemon::start(command("telegpud").arg("--config").arg(path("telegpud.toml")));

    let files = ["ca.pem", "client-laptop.pem", "client-laptop-key.pem"].map(path);
    let credentials = Credentials::of_files(files.each_ref().map(|file| Some(file.as_path()))).unwrap();
    let address = format!("https://{}", daemon.address);
    let connection = Connection::with(&address, &credentials.token("sample-ada".to_owned())).unwrap();
    let devices = connection.devices().await.unwrap().into_iter();
    assert_eq!(
        Vec::from_iter(devices.map(|one| (
            one.index,
            one.memory.unwrap().total_bytes,
            one.streams.unwrap().limit
        ))),
        [(2, 3 << 29, 5), (3, 3 << 29, 5)]
    );
    let users = connection.usage().await.unwrap().users;
    assert_eq!(
        Vec::from_iter(users.iter().map(|user| (user.name.as_str(), user.weight, user.memory_quota_bytes))),
        [("ada", 2.5, Some(512 << 20)), ("bo@lab.example", 1.0, Some(1_000_000_000))]
    );
}

#[tokio::test]
async fn the_graph_file_of_0_1_still_computes() {
    let server = Server::start(Backend::Cpu, "");
    let gpu = Client::connect(server.address()).await.unwrap();
    let graph = gpu.build_graph(&GraphDef::from_json(include_str!("0.1/graph.json")).unwrap()).unwrap();
    let total = gpu.upload(&tensor(DType::F32, &[1, 2], &[100.0, 200.0])).unwrap();
    let launch = graph
        .launch()
        .input("x", tensor(DType::F32, &[1, 2], &[1.0, 2.0]))
        .input("w", tensor(DType::F32, &[2, 2], &[3.0, 4.0, 5.0, -6.0]))
        .input("total", &total);
    let outputs = launch.await.unwrap();
    assert_eq!(["left", "right"].map(|name| outputs.get(name).unwrap().to_f64_vec()), [[22.0], [0.0]]);
    assert_eq!(total.download().await.unwrap().to_f64_vec(), [122.0, 200.0]);
}

#[tokio::test]
async fn the_login_files_still_log_in_and_lose_nothing_to_another_login() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("users.toml"), include_str!("0.2/users.toml")).unwrap();
    let lab = Lab::start_in(folder, "cpu", "", &[]);
    let other = Server::start(Backend::Cpu, "");
    for sample in [include_str!("0.1/login.json"), include_str!("0.2/login.json")] {
        let desk = Desk::new("");
        let sample = sample.replace("127.0.0.1:7171", &lab.daemon.address);
        std::fs::create_dir_all(desk.path("settings/telegpu")).unwrap();
        desk.write("settings/telegpu/login.json", &sample);
        assert!(desk.at_home("top", "").expect(0, "").stdout.contains("as ada"));

        desk.at_home(&format!("login {}", other.address()), "").expect(0, "as anonymous");
        let top = desk.at_home(&format!("top --server {}", lab.daemon.address), "");
        assert!(top.expect(0, "").stdout.contains("as ada"));
        let saved = std::fs::read_to_string(desk.path("settings/telegpu/login.json")).unwrap();
        for line in sample.lines().filter(|line| !line.contains("version")) {
            assert!(saved.contains(line.trim()), "{line} is not in {saved}");
        }
    }
}

/// Its lease lapses only in the year 2200.
#[tokio::test]
async fn the_state_folder_of_0_2_still_holds_its_lease_and_its_usage() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("users.toml"), include_str!("0.2/users.toml")).unwrap();
    std::fs::create_dir_all(folder.path().join("state/leases")).unwrap();
    let files: [(&str, &[u8]); 4] = [
        ("version", include_bytes!("0.2/state/version")),
        ("usage.sqlite", include_bytes!("0.2/state/usage.sqlite")),
        ("leases/0da2957fdb33c4c2.lease", include_bytes!("0.2/state/leases/0da2957fdb33c4c2.lease")),
        (
            "leases/0da2957fdb33c4c2-043764d93b9ac01b.tensors",
            include_bytes!("0.2/state/leases/0da2957fdb33c4c2-043764d93b9ac01b.tensors"),
        ),
    ];
    for (name, bytes) in files {
        std::fs::write(folder.path().join("state").join(name), bytes).unwrap();
    }
    let mut lab = Lab::start_in(folder, "cpu", "--state state", &[]);
    lab.tokens.insert("ada".to_owned(), "sample-ada".to_owned());

    let shown = lab.connection("ada").usage().await.unwrap().leases.remove(0);
    assert_eq!([shown.host, shown.program, shown.label], ["laptop", "train.py", "thesis"]);
    let history = lab.connection("ada").usage_history(UNIX_EPOCH, None, false).await.unwrap();
    assert_eq!(history.totals[0].device_seconds, 6.6173e-5);

    // The lease has taken four commands. They added 1 to `counting(3, 0)`, and failed to write handle 2.
    let id = "0da2957fdb33c4c221e4cdca78645fd4".to_owned();
    let mut stream = RawLease { id, same_host: None, channel: lab.channel("ada") }.attach().await;
    stream.last_sequence = 4;
    stream.call(raw::add_one(1, 1, 1)).await.unwrap();
    assert_eq!(stream.read(1).await.unwrap(), [2.0, 3.0, 4.0]);
    assert_refused(stream.read(2).await, Reason::HandleNotFound, "handle 9");
}

//! Files as an earlier release took them. Never edit one: a new release adds a folder of its own.

use telegpu_client::{Client, Connection, Credentials, DType, GraphDef};

use crate::support::lab::administer;
use crate::support::process::{Daemon, command};
use crate::support::{Backend, Server, tensor};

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
    let graph = gpu.create_graph(&GraphDef::from_json(include_str!("0.1/graph.json")).unwrap()).unwrap();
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

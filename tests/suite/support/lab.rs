//! A server with users. The benchmarks use this too.

use std::collections::HashMap;
use std::fs::File;

use telegpu_client::{Client, Connection, Credentials, Options};
use tempfile::TempDir;

use super::process::{Channel, Daemon, channel, command};

pub struct Lab {
    pub daemon: Daemon,
    pub tokens: HashMap<String, String>,
    pub folder: TempDir,
}

/// Runs `telegpud` in a folder, and gives its stdout and stderr.
pub fn administer(folder: &TempDir, arguments: &str) -> [String; 2] {
    let output = command("telegpud").current_dir(folder).args(arguments.split_whitespace()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap())
}

impl Lab {
    /// Each of `users` is a name, with the flags of `user add`. The log goes to the file `log`.
    pub fn start(backend: &str, flags: &str, users: &[&str]) -> Self {
        Self::start_in(TempDir::new().unwrap(), backend, flags, users)
    }

    pub fn start_with_tls(backend: &str, flags: &str, user: &str) -> Self {
        let folder = TempDir::new().unwrap();
        administer(&folder, "cert 127.0.0.1");
        Self::start_in(
            folder,
            backend,
            &format!("--tls-cert server.pem --tls-key server-key.pem {flags}"),
            &[user],
        )
    }

    pub async fn tls_client(&self, user: &str, same_host: bool) -> Client {
        let authority = std::fs::read_to_string(self.folder.path().join("ca.pem")).unwrap();
        let options =
            Options::default().credentials(self.credentials(user).authority(authority)).same_host(same_host);
        options.connect(format!("https://{}", self.daemon.address)).await.unwrap()
    }

    pub fn start_in(folder: TempDir, backend: &str, flags: &str, users: &[&str]) -> Self {
        let tokens = users.iter().map(|user| add_user(&folder, user)).collect();
        let mut telegpud = command("telegpud");
        telegpud
            .current_dir(&folder)
            .env("TELEGPU_DEVICES", "0")
            .stderr(File::create(folder.path().join("log")).unwrap());
        telegpud.args(["--backend", backend, "--users", "users.toml"]).args(flags.split_whitespace());
        Self { daemon: Daemon::start(&mut telegpud), tokens, folder }
    }

    pub fn options(&self, user: &str) -> Options {
        Options::default().credentials(self.credentials(user))
    }

    pub async fn client(&self, user: &str) -> Client {
        self.options(user).connect(&self.daemon.address).await.unwrap()
    }

    pub fn connection(&self, user: &str) -> Connection {
        Connection::with(&self.daemon.address, &self.credentials(user)).unwrap()
    }

    pub fn channel(&self, user: &str) -> Channel {
        channel(&self.daemon.address, Some(&self.tokens[user]))
    }

    fn credentials(&self, user: &str) -> Credentials {
        Credentials::default().token(self.tokens[user].clone())
    }
}

/// The name and the token.
pub fn add_user(folder: &TempDir, user: &str) -> (String, String) {
    let [token, _] = administer(folder, &format!("user add {user} --users users.toml"));
    (user.split(' ').next().unwrap().to_owned(), token.trim_end().to_owned())
}

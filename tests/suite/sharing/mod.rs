//! Several users on one server. `docs/reference/promises.md` names the tests that hold each promise.

mod access;
mod decoding;
mod quotas;
mod recovery;
mod settings;
mod tls;
mod turns;
mod watching;

use telegpu_client::diagnostics::{Device, UserUsage};
use telegpu_client::{Client, DType, Result};

use crate::support::lab::Lab;
use crate::support::{eventually, tensor};

impl Lab {
    pub fn log(&self) -> String {
        std::fs::read_to_string(self.folder.path().join("log")).unwrap()
    }

    fn edit_users(&self, edit: impl FnOnce(String) -> String) {
        let path = self.folder.path().join("users.toml");
        std::fs::write(&path, edit(std::fs::read_to_string(&path).unwrap())).unwrap();
    }

    pub async fn usage(&self, user: &str) -> UserUsage {
        self.connection(user)
            .usage()
            .await
            .unwrap()
            .users
            .into_iter()
            .find(|usage| usage.name == user)
            .unwrap()
    }

    pub async fn device(&self, user: &str) -> Device {
        self.connection(user).devices().await.unwrap().remove(0)
    }

    pub async fn wait_for_usage(&self, user: &str, what: &str, is_so: impl Fn(&UserUsage) -> bool) {
        eventually(what, async || is_so(&self.usage(user).await)).await;
    }
}

/// A GEMM whose answer depends on `seed`. A wrong answer fails the test, and an error is returned.
pub async fn checked_gemm(gpu: &Client, seed: u64) -> Result<()> {
    let value = (seed % 100_000) as f64;
    let product = gpu
        .gemm(tensor(DType::F32, &[1, 2], &[value, 3.0]), tensor(DType::F32, &[2, 1], &[5.0, 7.0]))
        .await?;
    assert_eq!(product.to_f64_vec(), [5.0 * value + 21.0]);
    Ok(())
}

#[test]
fn every_promise_names_a_test_that_exists() {
    let docs = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("docs/reference");
    let links = Vec::from_iter(
        include_str!("../../../docs/reference/promises.md")
            .lines()
            .filter_map(|row| row.split_once("| [`")?.1.split_once("`](")),
    );
    assert!(links.len() > 20);
    for (test, file) in links {
        let source = std::fs::read_to_string(docs.join(file.trim_end_matches(") |"))).unwrap();
        assert!(source.contains(&format!("fn {test}(")), "{test}");
    }
}

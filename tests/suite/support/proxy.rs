//! A network that fails on demand.

use std::sync::{Arc, Mutex};

use telegpu_client::{Client, Options};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

pub struct Proxy {
    pub address: String,
    server: Arc<Mutex<String>>,
    /// `None` while the network is down.
    connections: Arc<Mutex<Option<JoinSet<()>>>>,
}

impl Proxy {
    pub async fn to(server: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let proxy = Self {
            address: listener.local_addr().unwrap().to_string(),
            server: Arc::new(Mutex::new(server.to_owned())),
            connections: Arc::new(Mutex::new(Some(JoinSet::new()))),
        };
        let connections = proxy.connections.clone();
        let server = proxy.server.clone();
        tokio::spawn(async move {
            while let Ok((near, _)) = listener.accept().await {
                if let Some(connections) = &mut *connections.lock().unwrap() {
                    connections.spawn(relay(near, server.lock().unwrap().clone()));
                }
            }
        });
        proxy
    }

    /// One that takes no shortcut through shared memory.
    pub async fn client(&self) -> Client {
        Options::default().same_host(false).connect(&self.address).await.unwrap()
    }

    /// Takes new connections to another server.
    pub fn lead_to(&self, server: &str) {
        *self.server.lock().unwrap() = server.to_owned();
    }

    /// Drops every connection with whatever it was carrying, and takes no new ones.
    pub fn go_down(&self) {
        *self.connections.lock().unwrap() = None;
    }

    /// Drops every connection, and takes new ones.
    pub fn restart(&self) {
        *self.connections.lock().unwrap() = Some(JoinSet::new());
    }
}

pub async fn relay(mut near: TcpStream, server: String) {
    let Ok(mut far) = TcpStream::connect(server).await else { return };
    let _ = (near.set_nodelay(true), far.set_nodelay(true));
    let _ = tokio::io::copy_bidirectional(&mut near, &mut far).await;
}

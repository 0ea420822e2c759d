//! HTTP/1.1 by hand, so that a test can send what no client would.

use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

pub struct Reply {
    pub status: u16,
    /// Its status line and headers.
    pub head: String,
    pub json: Value,
}

/// Sends the start of a request. `line` has its method and path, and each of `headers` ends with a line break.
pub async fn begin(address: &str, line: &str, headers: &str, length: usize) -> TcpStream {
    let mut socket = TcpStream::connect(address).await.unwrap();
    let host = if headers.contains("Host:") { String::new() } else { format!("Host: {address}\r\n") };
    let length =
        if headers.contains("chunked") { String::new() } else { format!("Content-Length: {length}\r\n") };
    let head = format!("{line} HTTP/1.1\r\n{host}Connection: close\r\n{length}{headers}\r\n");
    socket.write_all(head.as_bytes()).await.unwrap();
    socket
}

pub async fn finish(mut socket: TcpStream) -> Reply {
    let mut reply = String::new();
    socket.read_to_string(&mut reply).await.unwrap();
    let (head, body) = reply.split_once("\r\n\r\n").unwrap();
    let json = if body.is_empty() { Value::Null } else { serde_json::from_str(body).expect(body) };
    Reply { status: head[9..12].parse().unwrap(), head: head.to_owned(), json }
}

pub async fn send(address: &str, line: &str, headers: &str, body: &[u8]) -> Reply {
    let mut socket = begin(address, line, headers, body.len()).await;
    socket.write_all(body).await.unwrap();
    finish(socket).await
}

pub async fn post(address: &str, path: &str, body: Value) -> Reply {
    send(address, &format!("POST {path}"), "", body.to_string().as_bytes()).await
}

impl Reply {
    #[track_caller]
    pub fn ok(self) -> Value {
        assert_eq!(self.status, 200, "{}", self.json);
        self.json
    }

    #[track_caller]
    pub fn refused(self, status: u16, words: &str) -> Self {
        let error = &self.json["error"];
        let message = error["message"].as_str().or(error.as_str()).unwrap_or_default();
        assert!(self.status == status && message.contains(words), "{} {}", self.status, self.json);
        self
    }
}

pub fn numbers(list: &Value) -> Vec<f64> {
    list.as_array().unwrap().iter().map(|number| number.as_f64().unwrap()).collect()
}

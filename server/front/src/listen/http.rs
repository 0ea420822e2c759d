//! The port for health and metrics. It takes no tokens, so any of its connections may give way to a new one.

use std::io;
use std::sync::Arc;

use axum::Router;
use axum::extract::connect_info::Connected;
use axum::extract::{ConnectInfo, Request};
use axum::middleware::map_request;
use axum::serve::{IncomingStream, Listener};
use telegpu_runtime::settings::Limits;
use tokio::net::TcpListener;
use tonic::transport::server::Connected as _;

use super::accept::{FileBudget, accept};
use super::connection::Connection;
use super::table::{ConnectionLimits, ConnectionTable, Slot};

struct CountingListener {
    listener: TcpListener,
    table: Arc<ConnectionTable>,
}

#[derive(Clone)]
struct Peer(Arc<Slot>);

pub fn serve_http(listener: TcpListener, routes: Router, limits: &Limits) {
    let total = FileBudget::of_process().http;
    let table = ConnectionTable::new(ConnectionLimits {
        total,
        anonymous: total,
        per_user: total,
        first_request: limits.first_request_timeout,
    });
    let service = routes.layer(map_request(note_request)).into_make_service_with_connect_info::<Peer>();
    tokio::spawn(axum::serve(CountingListener { listener, table }, service).into_future());
}

async fn note_request(ConnectInfo(Peer(slot)): ConnectInfo<Peer>, request: Request) -> Request {
    slot.note_request();
    request
}

impl Listener for CountingListener {
    type Io = Connection;
    type Addr = ();

    async fn accept(&mut self) -> (Connection, ()) {
        let (socket, permit) = accept(&self.table, || super::accept_tcp(&self.listener)).await;
        (Connection::plain(socket, permit), ())
    }

    fn local_addr(&self) -> io::Result<()> {
        Ok(())
    }
}

impl Connected<IncomingStream<'_, CountingListener>> for Peer {
    fn connect_info(stream: IncomingStream<'_, CountingListener>) -> Self {
        Self(stream.io().connect_info())
    }
}

//! What the end-to-end tests cannot bring about: peers at several addresses, and a write in the midst of a read.

use std::task::{Context, Waker};
use std::time::Duration;

use telegpu_front::{ConnectionLimits, ConnectionTable, Watched};

#[tokio::test]
async fn the_peer_with_the_most_anonymous_connections_gives_way_first() {
    let first_request = Duration::from_secs(3600);
    let table = ConnectionTable::new(ConnectionLimits { total: 9, anonymous: 3, per_user: 9, first_request });
    let mut permits = Vec::new();
    for address in ["192.0.2.1", "2001:db8::1", "2001:db8::2", "2001:db8::3"] {
        permits.push(table.admit(address.parse().ok()).await.unwrap());
    }
    let context = Context::from_waker(Waker::noop());
    let closed = Vec::from_iter(permits.iter().map(|permit| permit.slot.poll_closed(&context).is_ready()));
    assert_eq!(closed, [false, true, false, false]);
}

#[test]
fn what_was_read_during_a_write_is_not_adopted() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut watched = Watched::new("notes", vec![file.path().to_owned()]);
    watched.reload(|paths| Ok(std::fs::write(&paths[0], "more")?), |()| panic!("it was adopted"));
    assert!(watched.settles_at().is_some());
}

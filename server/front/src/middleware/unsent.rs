//! Keeps a reply in its user's backlog until its bytes have left.
//!
//! A small request can have a large reply, which stays in memory for as long as its caller does not read.

use std::sync::Arc;

use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use http_body_util::BodyExt;
use parking_lot::Mutex;
use telegpu_runtime::leases::Charge;

/// Collects the backlog charges of replies that are about to be encoded. It travels in a response's extensions.
#[derive(Clone, Default)]
pub struct Unsent(Arc<Mutex<Vec<Arc<Charge>>>>);

impl Unsent {
    pub fn add(&self, charge: Arc<Charge>) {
        self.0.lock().push(charge);
    }
}

struct ChargedBytes {
    bytes: Bytes,
    _charges: Vec<Arc<Charge>>,
}

impl AsRef<[u8]> for ChargedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

pub async fn keep_charged(mut response: Response) -> Response {
    let Some(unsent) = response.extensions_mut().remove::<Unsent>() else { return response };
    let charged = move |bytes| {
        let _charges = std::mem::take(&mut *unsent.0.lock());
        Bytes::from_owner(ChargedBytes { bytes, _charges })
    };
    response.map(|body| Body::new(body.map_frame(move |frame| frame.map_data(&charged))))
}

//! What a client in another language needs: a tensor's shape, a part of it, and replies that it can take.

use telegpu_client::{DType, Options, Reason, TensorSpec};
use telegpu_proto::command::Reply;
use telegpu_proto::v1::command::Kind;
use telegpu_proto::v1::lease_service_client::LeaseServiceClient;
use telegpu_proto::v1::{DataType, DescribeTensorRequest, GemmRequest, OpenLeaseRequest};

use crate::support::raw::{self, RawLease, checked};
use crate::support::{Backend, Server, assert_refused, counting, filled, on_both_backends};

on_both_backends!(a_range_of_any_size_is_downloaded);

async fn a_range_of_any_size_is_downloaded(backend: Backend) {
    const LENGTH: usize = 5_000_000;
    let server = Server::start(backend, "");
    for same_host in [true, false] {
        let gpu = Options::default().same_host(same_host).connect(server.address()).await.unwrap();
        let x = gpu.upload(&counting(LENGTH as u64, 0)).unwrap();
        for range in [0..0, 7..12, LENGTH..LENGTH, 1_000_001..1_600_000, 13..LENGTH] {
            let expected = counting(range.len() as u64, range.start as u64);
            assert_eq!(x.download_range(range).await.unwrap(), expected);
        }
        assert_refused(x.download_range(1..LENGTH + 1).await, Reason::InvalidRequest, "which has 5000000");
        assert_refused(
            x.download_range(usize::MAX - 1..usize::MAX).await,
            Reason::InvalidRequest,
            "do not lie in",
        );
    }
    server.assert_unharmed().await;
}

#[tokio::test]
async fn a_result_past_the_callers_limit_fails_alone_and_can_be_described() {
    let server = Server::start(Backend::Cpu, "");
    let mut service = LeaseServiceClient::new(server.channel());
    let stating = |max_reply_bytes| OpenLeaseRequest { max_reply_bytes, ..Default::default() };
    assert_refused(
        checked(service.open_lease(stating(1000)).await),
        Reason::InvalidRequest,
        "at least 2097152",
    );
    let id = checked(service.open_lease(stating(4 << 20)).await).unwrap().lease_id;
    let lease = RawLease { id, same_host: None, channel: server.channel() };
    let mut stream = lease.attach().await;
    let product = |output_handle| {
        let [a, b] = [[1024, 1], [1, 1024]].map(|shape| raw::inline(&filled(DType::F32, &shape, 2.0)));
        Kind::Gemm(GemmRequest { a, b, output_handle, ..Default::default() })
    };
    assert_refused(stream.call(product(0)).await, Reason::LimitExceeded, "a message of 4.0 MiB");
    stream.call(product(5)).await.unwrap();
    assert_refused(stream.call(raw::read(5)).await, Reason::LimitExceeded, "read a range");

    let describe = |handle| DescribeTensorRequest { lease_id: lease.id.clone(), handle };
    let spec = TensorSpec::new(DType::F32, [1024, 1024]).unwrap();
    assert!(
        matches!(stream.call(Kind::DescribeTensor(describe(5))).await, Ok(Reply::Spec(found)) if found == spec)
    );
    let described = checked(lease.tensors().describe_tensor(describe(5)).await).unwrap();
    assert_eq!((described.dtype(), described.size_bytes), (DataType::F32, 4 << 20));
    assert_refused(checked(lease.tensors().describe_tensor(describe(6)).await), Reason::HandleNotFound, "6");
}

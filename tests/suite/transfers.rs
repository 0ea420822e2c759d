//! Chunked uploads and downloads.

use futures_util::future::join_all;
use telegpu_client::Reason;
use telegpu_proto::v1::command::Kind;
use telegpu_proto::v1::{BeginDownload, DownloadRequest};

use crate::support::raw::{self, ADDER, RawLease, checked, explained};
use crate::support::{Backend, Server, adder, assert_refused, counting, on_both_backends};

on_both_backends!(
    tensors_of_any_size_come_back_whole,
    ranges_may_come_early_and_on_other_connections,
    a_cut_off_upload_leaves_no_tensor,
    wrong_ranges_and_chunks_are_refused,
    a_stalled_caller_blocks_nobody_in_an_arena_of_two_chunks,
    stalled_transfers_time_out,
    a_call_that_waits_keeps_no_transfer_alive,
    a_fenced_streams_unread_replies_do_not_block_the_new_one,
);

const MIB_OF_FLOATS: u64 = 1 << 18;

async fn tensors_of_any_size_come_back_whole(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    for length in [0, 1, MIB_OF_FLOATS + 1, 4 * MIB_OF_FLOATS, 9 * MIB_OF_FLOATS - 1, 63 * MIB_OF_FLOATS + 3]
    {
        let values = counting(length, 0);
        assert!(gpu.upload(&values).unwrap().download().await.unwrap() == values, "{length} floats");
    }
    let progress = gpu.progress();
    assert_eq!([progress.moved_bytes, progress.total_bytes], [2 * 4 * (76 * MIB_OF_FLOATS + 2); 2]);
    server.assert_unharmed().await;
}

async fn ranges_may_come_early_and_on_other_connections(backend: Backend) {
    let server = Server::start(backend, "");
    let lease = RawLease::open(&server).await;
    let elsewhere = RawLease { same_host: None, id: lease.id.clone(), channel: server.channel() };
    let values = counting(4, 1);
    let tail = elsewhere.upload(1, 6, 10).chunk(6, &values.bytes()[6..9]).chunk(9, &values.bytes()[9..]);
    let mut stream = lease.attach().await;
    stream.send(raw::begin_upload(1, 4));
    tail.finish().await.unwrap();
    lease.upload(1, 0, 6).chunk(0, &values.bytes()[..6]).finish().await.unwrap();
    stream.next().await.1.unwrap();
    assert_eq!(lease.read(1).await.unwrap(), values);
}

async fn a_cut_off_upload_leaves_no_tensor(backend: Backend) {
    let server = Server::start(backend, "");
    let lease = RawLease::open(&server).await;
    let mut stream = lease.attach().await;
    stream.call(raw::create_graph(ADDER, &adder())).await.unwrap();
    for ends_cleanly in [true, false] {
        let (loans, proxy) = (
            server.device().await.streams.unwrap().loans,
            crate::support::proxy::Proxy::to(server.address()).await,
        );
        let channel = crate::support::process::channel(&proxy.address, None);
        let sequence = stream.send(raw::begin_upload(1, 4 * MIB_OF_FLOATS));
        stream.send(raw::add_one(1, 2, 1));
        let upload = RawLease { same_host: None, id: lease.id.clone(), channel }
            .upload(sequence, 0, 4 << 20)
            .chunk(0, &[1; 1 << 20]);
        server.wait_until("a chunk has arrived", |device| device.streams.unwrap().loans > loans).await;
        if ends_cleanly {
            assert_refused(upload.finish().await, Reason::TransferIncomplete, "ended at byte 1048576");
        } else {
            upload.call.abort();
            proxy.go_down();
        }
        let [upload, dependent] = stream.collect().await;
        let cause =
            assert_refused(upload, Reason::TransferIncomplete, "the upload of 4194304 bytes is incomplete");
        assert_eq!(
            [dependent.unwrap_err(), lease.read(1).await.unwrap_err()],
            [cause.inherited(), cause.inherited()]
        );
        server.assert_unharmed().await;
    }
}

async fn wrong_ranges_and_chunks_are_refused(backend: Backend) {
    let server = Server::start(backend, "");
    let lease = RawLease::open(&server).await;
    let mut stream = lease.attach().await;
    let open = stream.send(raw::begin_upload(1, 4));
    lease.upload(open, 4, 4).chunk(4, &[0; 4]).finish().await.unwrap();
    for (offset, length, words) in [
        (8, 9, "not a range"),
        (u64::MAX, 2, "not a range"),
        (0, 0, "not a range"),
        (0, 5, "overlap"),
        (7, 2, "overlap"),
    ] {
        assert_refused(lease.upload(open, offset, length).finish().await, Reason::InvalidRequest, words);
    }
    let download = lease.tensors().download(DownloadRequest { range: Some(lease.range(open, 0, 4)) }).await;
    assert_refused(checked(download), Reason::TransferNotFound, "no download");
    assert_refused(lease.upload(0, 0, 4).finish().await, Reason::TransferNotFound, "command 0");

    assert_refused(
        lease.upload(open, 8, 4).chunk(8, &[0; 5]).finish().await,
        Reason::InvalidRequest,
        "owes bytes 8 to 12",
    );
    assert_refused(stream.next().await.1, Reason::InvalidRequest, "owes bytes 8 to 12");
    let again = stream.send(raw::begin_upload(1, 4));
    assert_refused(
        lease.upload(again, 0, 8).chunk(4, &[0; 4]).finish().await,
        Reason::InvalidRequest,
        "4 bytes at 4",
    );
    server.assert_unharmed().await;
}

/// Leaves an upload half sent, and a download unread.
async fn stall(
    server: &Server,
) -> (RawLease, raw::RawStream, raw::RawUpload, tonic::Streaming<telegpu_proto::v1::DownloadResponse>) {
    let lease = RawLease::open(server).await;
    lease.create(1, &counting(32 * MIB_OF_FLOATS, 0)).await.unwrap();
    let mut stream = lease.attach().await;
    let download = stream.send(Kind::BeginDownload(BeginDownload { handle: 1, elements: None }));
    let upload = stream.send(raw::begin_upload(2, 4 * MIB_OF_FLOATS));
    let elsewhere = RawLease { same_host: None, id: lease.id.clone(), channel: server.channel() };
    let download = elsewhere
        .tensors()
        .download(DownloadRequest { range: Some(lease.range(download, 0, 32 << 20)) })
        .await;
    let upload = lease.upload(upload, 0, 4 << 20).chunk(0, &[1; 3 << 19]);
    (lease, stream, upload, checked(download).unwrap())
}

async fn a_stalled_caller_blocks_nobody_in_an_arena_of_two_chunks(backend: Backend) {
    let server = Server::start(backend, "--arena 2MiB --transfer-timeout 1h");
    let (lease, mut stream, _upload, _download) = stall(&server).await;
    for _ in 0..200 {
        stream.send(raw::read(1));
    }
    let others = (0..6).map(async |first| {
        let values = counting(9 * MIB_OF_FLOATS, first);
        assert!(server.client().await.upload(&values).unwrap().download().await.unwrap() == values);
    });
    join_all(others).await;
    // Of 200 reads of 32 MiB, a caller that does not listen gets only what the backlog holds.
    let loans = server.device().await.streams.unwrap().loans;
    assert!(loans < 20 * 32, "{loans} copies were made");
    lease.close().await;
    server.assert_unharmed().await;
}

async fn stalled_transfers_time_out(backend: Backend) {
    let server = Server::start(backend, "--transfer-timeout 3s");
    let (_lease, mut stream, upload, mut download) = stall(&server).await;
    stream.send(raw::begin_upload(3, 1));
    let [unread, half_sent, never_sent] = stream.collect().await;
    let unread = assert_refused(
        unread,
        Reason::TransferIncomplete,
        "download of 33554432 bytes is incomplete: a call stood still for 3s",
    );
    assert_eq!(
        upload.finish().await,
        Err(assert_refused(half_sent, Reason::TransferIncomplete, "stood still"))
    );
    assert_refused(never_sent, Reason::TransferIncomplete, "no call came for 3s");
    let ending = loop {
        if let Err(status) = download.message().await.map(Option::unwrap) {
            break explained(&status);
        }
    };
    assert_eq!(ending, unread);
    stream.call(raw::free(1)).await.unwrap();
    server.assert_unharmed().await;
}

async fn a_call_that_waits_keeps_no_transfer_alive(backend: Backend) {
    let server = Server::start(backend, "--transfer-timeout 1s");
    let lease = RawLease::open(&server).await;
    let mut stream = lease.attach().await;
    stream.send(raw::begin_upload(1, 1));
    let sequence = stream.send(Kind::BeginDownload(BeginDownload { handle: 1, elements: None }));
    let download =
        lease.tensors().download(DownloadRequest { range: Some(lease.range(sequence, 0, 4)) }).await;
    assert_refused(checked(download), Reason::TransferIncomplete, "no call came");
    assert_refused(
        lease.upload(99, 0, 4).finish().await,
        Reason::TransferNotFound,
        "command 99 did not come",
    );
}

async fn a_fenced_streams_unread_replies_do_not_block_the_new_one(backend: Backend) {
    let server = Server::start(backend, "--max-queued-commands 8");
    let lease = RawLease::open(&server).await;
    lease.create(1, &counting(3 * MIB_OF_FLOATS, 0)).await.unwrap();
    let mut deaf =
        RawLease { same_host: None, id: lease.id.clone(), channel: server.channel() }.attach().await;
    for _ in 0..30 {
        deaf.send(raw::read(1));
    }
    crate::support::eventually("the queue is full", async || {
        lease.read(2).await.unwrap_err().reason() == Reason::QueueFull
    })
    .await;
    let mut stream = lease.attach().await;
    for _ in 0..30 {
        stream.send(raw::read(1));
    }
    for reply in stream.collect::<30>().await {
        assert_eq!(raw::values(reply).unwrap().len() as u64, 3 * MIB_OF_FLOATS);
    }
}

#[tokio::test]
async fn a_streamed_upload_lets_go_of_the_pieces_that_it_has_sent() {
    use std::sync::Arc;
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::Relaxed;

    struct Piece(Vec<u8>, #[expect(dead_code, reason = "only counted")] Arc<()>);
    impl AsRef<[u8]> for Piece {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    const MEBIBYTES: usize = 512;
    let server = Server::start(Backend::Cpu, "");
    let gpu = telegpu_client::Options::default().same_host(false).connect(server.address()).await.unwrap();
    let (alive, most) = (Arc::new(()), Arc::new(AtomicUsize::new(0)));
    let (bytes, seen) =
        (|count| telegpu_client::TensorSpec::new(telegpu_client::DType::I8, [count]), most.clone());
    let read = move |range: std::ops::Range<u64>| {
        seen.fetch_max(Arc::strong_count(&alive), Relaxed);
        let piece = Piece(vec![0; (range.end - range.start) as usize], alive.clone());
        telegpu_client::HostTensor::from_bytes(
            bytes(range.end - range.start)?,
            prost::bytes::Bytes::from_owner(piece),
        )
    };
    gpu.upload_with(bytes((MEBIBYTES << 20) as u64).unwrap(), read).unwrap().ready().await.unwrap();
    assert!((1..MEBIBYTES / 4).contains(&most.load(Relaxed)), "{most:?} pieces of 1 MiB at once");
}

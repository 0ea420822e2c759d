//! The way through shared memory, beside the way over the network.

use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use telegpu_client::{Client, DType, Options, Reason, Transport};
use telegpu_proto::same_host::{
    SameHostRequest, SameHostResponse, read_greeting, socket_path, write_greeting,
};
use telegpu_proto::v1::CopySharedRequest;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::UnixStream;

use crate::support::lab::Lab;
use crate::support::raw::{RawLease, checked};
use crate::support::{
    Backend, Server, adder, assert_refused, counting, eventually, on_both_backends, raw, scalar,
};

on_both_backends!(
    tensors_and_buffers_arrive_whole_by_either_way,
    a_buffer_fits_only_its_own_lease_and_shape,
    a_range_outside_a_region_is_refused_and_a_region_cannot_shrink,
    a_region_may_go_while_its_copies_run,
);

/// Past two pinned pieces, and no multiple of any chunk.
const FLOATS: u64 = (9 << 20) + 3;

async fn connect(server: &Server, same_host: bool) -> Client {
    Options::default().same_host(same_host).connect(server.address()).await.unwrap()
}

async fn tensors_and_buffers_arrive_whole_by_either_way(backend: Backend) {
    let server = Server::start(backend, "");
    for (same_host, transport) in [(true, Transport::SharedMemory), (false, Transport::Tcp)] {
        let gpu = connect(&server, same_host).await;
        let graph = gpu.build_graph(&adder()).unwrap();
        // The middle one rides inline, through many turns of the ring.
        for length in [0, 1, 900_001, FLOATS] {
            let (values, mut buffer) = (counting(length, 0), gpu.buffer(DType::F32, [length]).await.unwrap());
            assert_eq!(buffer.is_shared(), same_host && length > 0);
            assert!(buffer.bytes().iter().all(|&byte| byte == 0));
            assert_eq!(gpu.upload(&values).unwrap().download().await.unwrap(), values);

            buffer.values_mut().unwrap().copy_from_slice(&values.to_vec::<f32>().unwrap());
            let x = gpu.upload_from(&buffer).await.unwrap();
            buffer.bytes_mut().fill(0xFF);
            let sum = graph
                .launch()
                .input("x", &x)
                .input("step", scalar(7.0))
                .resident()
                .unwrap()
                .remove("sum")
                .unwrap();
            let buffer = sum.download_into(buffer).unwrap().await.unwrap();
            assert!(
                buffer.values::<f32>().unwrap() == counting(length, 7).to_vec::<f32>().unwrap(),
                "{length} by {transport}"
            );
        }
        assert_eq!(gpu.transport(), transport);
    }
    server.assert_unharmed().await;
}

async fn a_buffer_fits_only_its_own_lease_and_shape(backend: Backend) {
    let server = Server::start(backend, "");
    let (gpu, other) = (connect(&server, true).await, connect(&server, true).await);
    let buffer = gpu.buffer(DType::F32, [4]).await.unwrap();
    assert_refused(buffer.values::<i32>(), Reason::TypeMismatch, "holds f32, not i32");
    assert_refused(other.upload_from(&buffer).await, Reason::HandleNotFound, "another lease");
    let longer = gpu.upload(&counting(5, 0)).unwrap();
    assert_refused(longer.download_into(buffer).map(drop), Reason::ShapeMismatch, "must be the same");
}

/// The connection, the answer, and the region's file unless that was an error.
async fn knock(
    lease: &RawLease,
    ticket: Option<&str>,
    region_bytes: u64,
) -> (UnixStream, SameHostResponse, Option<OwnedFd>) {
    let offer = lease.same_host.as_ref().unwrap();
    let mut socket = UnixStream::connect(socket_path(&offer.socket_name)).await.unwrap();
    let request = SameHostRequest { ticket: ticket.unwrap_or(&offer.ticket).to_owned(), region_bytes };
    write_greeting(&mut socket, &request).await.unwrap();
    let response = read_greeting(&mut socket).await.unwrap();
    let receive = || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        recvmsg(&socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
        Ok(match control.drain().next() {
            Some(RecvAncillaryMessage::ScmRights(mut files)) => files.next(),
            _ => None,
        })
    };
    let file = socket.async_io(Interest::READABLE, receive).await.unwrap();
    (socket, response, file)
}

async fn copy_up(
    lease: &RawLease,
    sequence: u64,
    region: u64,
    region_offset_bytes: u64,
    length: u64,
) -> telegpu_client::Result<()> {
    let request = CopySharedRequest {
        range: Some(lease.range(sequence, 0, length)),
        from_device: false,
        region,
        region_offset_bytes,
    };
    checked(lease.tensors().copy_shared(request).await).map(drop)
}

async fn a_range_outside_a_region_is_refused_and_a_region_cannot_shrink(backend: Backend) {
    const SIZE: u64 = (16 << 20) + 8;
    let server = Server::start(backend, "");
    let (lease, other) = (RawLease::open(&server).await, RawLease::open(&server).await);
    let pinned = async |mut socket: UnixStream| {
        socket.write_u8(0).await.unwrap();
        (read_greeting::<SameHostResponse>(&mut socket).await.unwrap().error_message, socket)
    };
    assert!(pinned(knock(&lease, None, SIZE).await.0).await.0.contains("untouched pages"));
    let (socket, SameHostResponse { region, .. }, file) = knock(&lease, None, SIZE).await;
    let (file, values) = (file.unwrap(), counting(4, 1));
    assert_eq!(rustix::fs::ftruncate(&file, 8), Err(rustix::io::Errno::PERM));
    rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::empty(), 0, SIZE).unwrap();
    let (problem, _socket) = pinned(socket).await;
    assert_eq!(problem, "");
    // Across the border between two pinned pieces.
    rustix::io::pwrite(&file, values.bytes(), SIZE - 16).unwrap();

    let mut stream = lease.attach().await;
    let sequence = stream.send(raw::begin_upload(1, 4));
    for offset in [SIZE - 15, u64::MAX] {
        assert_refused(
            copy_up(&lease, sequence, region, offset, 16).await,
            Reason::InvalidRequest,
            "outside a shared region",
        );
    }
    assert_refused(copy_up(&other, 1, region, 0, 16).await, Reason::HandleNotFound, "no shared region");
    copy_up(&lease, sequence, region, SIZE - 16, 16).await.unwrap();
    assert_eq!(lease.read(1).await.unwrap(), values);
}

async fn a_region_may_go_while_its_copies_run(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = connect(&server, true).await;
    let (values, pause) = (counting(FLOATS, 0), |round: u64| std::time::Duration::from_micros(300 * round));
    let tensor = gpu.upload(&values).unwrap();
    for round in 0..8 {
        let download = tensor.download_into(gpu.buffer(DType::F32, [FLOATS]).await.unwrap()).unwrap();
        drop(tokio::time::timeout(pause(round), download).await);
    }
    assert_eq!(tensor.download().await.unwrap(), values);
    drop(tensor);
    server.assert_unharmed().await;
}

#[tokio::test]
async fn a_server_can_withhold_it_and_tls_does_not() {
    let server = Server::start(Backend::Cpu, "--no-same-host");
    assert_eq!(connect(&server, true).await.transport(), Transport::Tcp);
    let lab = Lab::start_with_tls("cpu", "", "alice");
    for (same_host, transport) in [(true, Transport::SharedMemory), (false, Transport::Tls)] {
        let (gpu, values) = (lab.tls_client("alice", same_host).await, counting(FLOATS, 0));
        assert_eq!(
            (gpu.upload(&values).unwrap().download().await.unwrap(), gpu.transport()),
            (values, transport)
        );
    }
}

#[tokio::test]
async fn shared_memory_has_a_quota_for_each_user_and_comes_back() {
    let lab = Lab::start("cpu", "--max-shared-memory 8MiB", &["alice", "bob"]);
    let connect = async |user| lab.options(user).same_host(true).connect(&lab.daemon.address).await.unwrap();
    let (alice, her_other, bob) = (connect("alice").await, connect("alice").await, connect("bob").await);
    let held = alice.buffer(DType::I8, [8 << 20]).await.unwrap();
    for size in [1, 1_u64 << 60] {
        assert_refused(
            her_other.buffer(DType::I8, [size]).await,
            Reason::QuotaExceeded,
            "--max-shared-memory",
        );
    }
    bob.buffer(DType::I8, [8 << 20]).await.unwrap();
    let values = counting(FLOATS, 0);
    assert_eq!(
        alice.upload(&values).unwrap().download().await.unwrap(),
        values,
        "ordinary tensors need none"
    );
    drop(held);
    eventually("the quota came back", async || her_other.buffer(DType::I8, [8 << 20]).await.is_ok()).await;
}

#[tokio::test]
async fn transfers_wait_for_no_launch_that_they_do_not_depend_on() {
    let server = Server::start(Backend::Cpu, "");
    let (gpu, values) = (connect(&server, true).await, counting(FLOATS, 0));
    let graph = gpu.build_graph(&adder()).unwrap();
    let x = gpu.upload(&counting(1 << 19, 0)).unwrap();
    let _endless = graph
        .launch()
        .input("x", &x)
        .input("step", scalar(1.0))
        .output("sum", &x)
        .repeat(u32::MAX)
        .submit()
        .unwrap();
    for _ in 0..3 {
        let mut buffer = gpu.buffer(DType::F32, [FLOATS]).await.unwrap();
        buffer = gpu.upload(&values).unwrap().download_into(buffer).unwrap().await.unwrap();
        assert!(buffer.bytes() == values.bytes());
    }
}

#[tokio::test]
async fn the_socket_wants_the_ticket_of_an_open_lease() {
    let lab = Lab::start("cpu", "", &["alice"]);
    let lease = RawLease::open_on(lab.channel("alice")).await;
    let (mut channel, mut region) = (knock(&lease, None, 0).await.0, knock(&lease, None, 1).await.0);
    let is_refused = async |ticket: Option<&str>| {
        let (_, response, file) = knock(&lease, ticket, 0).await;
        response.error_reason == Reason::LeaseNotFound.name() && file.is_none()
    };
    for ticket in ["", &lease.id, &lab.tokens["alice"]] {
        assert!(is_refused(Some(ticket)).await, "{ticket}");
    }
    crate::support::lab::administer(&lab.folder, "user remove alice --users users.toml");
    for socket in [&mut channel, &mut region] {
        socket.read_to_end(&mut Vec::new()).await.unwrap();
    }
    eventually("the ticket is void", async || is_refused(None).await).await;
}

#[tokio::test]
async fn nonsense_in_a_channel_ends_only_that_channel() {
    let server = Server::start(Backend::Cpu, "");
    let lease = RawLease::open(&server).await;
    lease.create(1, &counting(4, 0)).await.unwrap();
    for word in [3_u64, 40, 1 << 17, u64::MAX] {
        let (mut socket, _, file) = knock(&lease, None, 0).await;
        let size = rustix::fs::fstat(file.as_ref().unwrap()).unwrap().st_size as usize;
        // Every position and every byte, except that the client's ring has been read up to 0.
        let mut nonsense = word.to_le_bytes().repeat(size / 8);
        nonsense[size / 2 + 8..][..256].fill(0);
        rustix::io::pwrite(file.unwrap(), &nonsense, 0).unwrap();
        drop(socket.write_all(&[0]).await);
        drop(socket.shutdown().await);
        drop(socket.read_to_end(&mut Vec::new()).await);
    }
    assert_eq!(lease.read(1).await.unwrap(), counting(4, 0));
    lease.close().await;
    server.assert_unharmed().await;
}

//! The protocol by hand, for what the client library would never send.

use telegpu_client::{Error, GraphDef, HostTensor, Reason};
use telegpu_proto::command::Reply;
use telegpu_proto::error_from_status;
use telegpu_proto::v1::command::Kind;
use telegpu_proto::v1::execute_request::Action;
use telegpu_proto::v1::lease_service_client::LeaseServiceClient;
use telegpu_proto::v1::operand::Source;
use telegpu_proto::v1::tensor_service_client::TensorServiceClient;
use telegpu_proto::v1::upload_request::Part;
use telegpu_proto::v1::*;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Response, Status, Streaming};

use super::process::Channel;
use super::{Server, scalar};

/// The handle under which tests keep `adder()`.
pub const ADDER: u64 = 1;

pub fn checked<T>(answer: Result<Response<T>, Status>) -> Result<T, Error> {
    answer.map(Response::into_inner).map_err(|status| explained(&status))
}

pub fn explained(status: &Status) -> Error {
    error_from_status(status).unwrap_or_else(|| panic!("no ErrorInfo in {status:?}"))
}

/// Calls any RPC with one empty message, and waits for its first reply.
pub async fn call_by_path(channel: &Channel, path: &str) -> Result<(), Status> {
    let mut grpc = tonic::client::Grpc::new(channel.clone());
    grpc.ready().await.unwrap();
    let codec = tonic_prost::ProstCodec::<(), ()>::default();
    grpc.streaming(tonic::Request::new(tokio_stream::once(())), path.parse().unwrap(), codec)
        .await?
        .into_inner()
        .message()
        .await
        .map(drop)
}

/// A call in bare HTTP/2, with no timer of its own. It stalls if `message` is shorter than `length`.
pub async fn call_by_hand(
    address: String,
    path: &str,
    headers: Vec<(&str, String)>,
    length: usize,
    message: Vec<u8>,
) -> Status {
    let (mut client, connection) =
        h2::client::handshake(tokio::net::TcpStream::connect(&address).await.unwrap()).await.unwrap();
    tokio::spawn(connection);
    let request = tonic::codegen::http::Request::post(format!("http://{address}/telegpu.v1.{path}"))
        .header("content-type", "application/grpc");
    let request = headers.into_iter().fold(request, |request, (name, value)| request.header(name, value));
    let (response, mut body) = client.send_request(request.body(()).unwrap(), false).unwrap();
    // The header comes in two pieces, as it may on any network.
    let framed = [&[0][..], &(length as u32).to_be_bytes(), &message].concat();
    body.send_data(framed[..2].to_vec().into(), false).unwrap();
    body.send_data(framed[2..].to_vec().into(), message.len() == length).unwrap();
    Status::from_header_map(response.await.unwrap().headers()).unwrap()
}

pub struct RawLease {
    pub id: String,
    pub same_host: Option<SameHostOffer>,
    pub channel: Channel,
}

pub struct RawStream {
    pub requests: mpsc::UnboundedSender<ExecuteRequest>,
    pub replies: Streaming<ExecuteResponse>,
    pub last_sequence: u64,
}

/// An upload call that stays open until it is finished or dropped.
pub struct RawUpload {
    parts: mpsc::UnboundedSender<UploadRequest>,
    pub call: JoinHandle<Result<UploadResponse, Error>>,
}

impl RawLease {
    pub async fn open(server: &Server) -> Self {
        Self::open_on(server.channel()).await
    }

    pub async fn open_on(channel: Channel) -> Self {
        let opened = LeaseServiceClient::new(channel.clone()).open_lease(OpenLeaseRequest::default()).await;
        let OpenLeaseResponse { lease_id, same_host, .. } = checked(opened).unwrap();
        Self { id: lease_id, same_host, channel }
    }

    pub fn tensors(&self) -> TensorServiceClient<Channel> {
        TensorServiceClient::new(self.channel.clone())
    }

    pub async fn try_attach(&self) -> Result<RawStream, Error> {
        let (requests, outgoing) = mpsc::unbounded_channel();
        requests
            .send(ExecuteRequest {
                action: Some(Action::AttachLeaseId(self.id.clone())),
                acknowledged_sequence: 0,
            })
            .unwrap();
        let replies = checked(
            LeaseServiceClient::new(self.channel.clone())
                .execute(UnboundedReceiverStream::new(outgoing))
                .await,
        )?;
        Ok(RawStream { requests, replies, last_sequence: 0 })
    }

    pub async fn attach(&self) -> RawStream {
        self.try_attach().await.unwrap()
    }

    pub async fn close(&self) {
        checked(
            LeaseServiceClient::new(self.channel.clone())
                .close_lease(CloseLeaseRequest { lease_id: self.id.clone() })
                .await,
        )
        .unwrap();
    }

    pub async fn create(&self, handle: u64, tensor: impl Into<Tensor>) -> Result<(), Error> {
        let request = CreateTensorRequest { lease_id: self.id.clone(), handle, tensor: Some(tensor.into()) };
        checked(self.tensors().create_tensor(request).await).map(drop)
    }

    pub async fn read(&self, handle: u64) -> Result<HostTensor, Error> {
        checked(
            self.tensors()
                .read_tensor(ReadTensorRequest { lease_id: self.id.clone(), handle, elements: None })
                .await,
        )?
        .tensor
        .unwrap()
        .try_into()
    }

    pub fn range(&self, sequence: u64, offset_bytes: u64, length_bytes: u64) -> TransferRange {
        TransferRange { lease_id: self.id.clone(), sequence, offset_bytes, length_bytes }
    }

    pub fn upload(&self, sequence: u64, offset: u64, length: u64) -> RawUpload {
        let ((parts, outgoing), mut service) = (mpsc::unbounded_channel(), self.tensors());
        parts.send(UploadRequest { part: Some(Part::Range(self.range(sequence, offset, length))) }).unwrap();
        RawUpload {
            parts,
            call: tokio::spawn(async move {
                checked(service.upload(UnboundedReceiverStream::new(outgoing)).await)
            }),
        }
    }
}

impl RawUpload {
    pub fn chunk(self, offset_bytes: u64, data: &[u8]) -> Self {
        // The server may already have refused the call.
        drop(self.parts.send(UploadRequest {
            part: Some(Part::Chunk(Chunk { offset_bytes, data: data.to_vec().into() })),
        }));
        self
    }

    pub async fn finish(self) -> Result<(), Error> {
        drop(self.parts);
        self.call.await.unwrap().map(drop)
    }
}

impl RawStream {
    pub fn act(&self, action: Action) {
        self.requests.send(ExecuteRequest { action: Some(action), acknowledged_sequence: 0 }).unwrap();
    }

    pub fn send(&mut self, kind: Kind) -> u64 {
        self.last_sequence += 1;
        self.act(Action::Command(Command {
            sequence: self.last_sequence,
            kind: Some(kind),
            ..Default::default()
        }));
        self.last_sequence
    }

    pub async fn next(&mut self) -> (u64, Result<Reply, Error>) {
        let response = self.replies.message().await.unwrap().unwrap();
        (response.sequence, Reply::decode(response.outcome))
    }

    /// The next `N` replies, in the order of their commands.
    pub async fn collect<const N: usize>(&mut self) -> [Result<Reply, Error>; N] {
        let mut replies = std::collections::BTreeMap::new();
        while replies.len() < N {
            replies.extend([self.next().await]);
        }
        Vec::from_iter(replies.into_values()).try_into().unwrap()
    }

    /// Runs a command whose reply must be the next one.
    pub async fn call(&mut self, kind: Kind) -> Result<Reply, Error> {
        let sent = self.send(kind);
        let (answered, reply) = self.next().await;
        assert_eq!(answered, sent, "another command was answered first: {reply:?}");
        reply
    }

    pub async fn read(&mut self, handle: u64) -> Result<Vec<f64>, Error> {
        values(self.call(read(handle)).await)
    }

    pub async fn ending(&mut self) -> Result<(), Error> {
        while self.replies.message().await.map_err(|status| explained(&status))?.is_some() {}
        Ok(())
    }
}

pub fn values(reply: Result<Reply, Error>) -> Result<Vec<f64>, Error> {
    match reply? {
        Reply::Tensor(tensor) => Ok(tensor.to_f64_vec()),
        other => Err(Reason::Unknown.error(format!("{other:?} is not a tensor"))),
    }
}

pub fn inline(tensor: impl Into<Tensor>) -> Option<Operand> {
    Some(Operand { source: Some(Source::InlineTensor(tensor.into())) })
}

pub fn resident(handle: u64) -> Option<Operand> {
    Some(Operand { source: Some(Source::Handle(handle)) })
}

pub fn create(handle: u64, tensor: &HostTensor) -> Kind {
    Kind::CreateTensor(CreateTensorRequest { handle, tensor: Some(tensor.into()), ..Default::default() })
}

pub fn read(handle: u64) -> Kind {
    Kind::ReadTensor(ReadTensorRequest { handle, ..Default::default() })
}

pub fn free(handle: u64) -> Kind {
    Kind::FreeTensor(FreeTensorRequest { handle, ..Default::default() })
}

pub fn begin_upload(handle: u64, floats: u64) -> Kind {
    Kind::BeginUpload(BeginUpload { handle, dtype: DataType::F32.into(), shape: vec![floats] })
}

pub fn create_graph(handle: u64, graph: &GraphDef) -> Kind {
    Kind::CreateGraph(CreateGraphRequest { handle, graph: Some(graph.into()), ..Default::default() })
}

/// `output = input + 1`, `repeat_count` times, with the graph under [`ADDER`].
pub fn add_one(input: u64, output: u64, repeat_count: u32) -> Kind {
    Kind::LaunchGraph(
        LaunchGraphRequest { handle: ADDER, repeat_count, ..Default::default() }
            .with_input("x", resident(input).unwrap())
            .with_input("step", inline(&scalar(1.0)).unwrap())
            .with_output("sum", output),
    )
}

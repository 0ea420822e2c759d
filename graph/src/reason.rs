//! The reasons for which something can fail, and their gRPC codes.

use serde::{Deserialize, Serialize};

/// The gRPC status codes that telegpu's errors have. `code as i32` gives gRPC's own number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GrpcCode {
    /// The caller withdrew the call.
    Cancelled = 1,
    /// No other code fits.
    Unknown = 2,
    /// The request is wrong in itself.
    InvalidArgument = 3,
    /// The time for the call ran out.
    DeadlineExceeded = 4,
    /// The request names something that does not exist.
    NotFound = 5,
    /// The request would make something that exists.
    AlreadyExists = 6,
    /// The caller is known, and may not do that.
    PermissionDenied = 7,
    /// A quota, a limit or the memory has no room.
    ResourceExhausted = 8,
    /// The lease or the device is in no state to do that.
    FailedPrecondition = 9,
    /// The work was broken off.
    Aborted = 10,
    /// The server or its device has a fault.
    Internal = 13,
    /// Nothing can serve the call at the moment.
    Unavailable = 14,
    /// A reply is gone.
    DataLoss = 15,
    /// The caller showed no valid token.
    Unauthenticated = 16,
}

macro_rules! reasons {
    ($($(#[$doc:meta])* $variant:ident = ($name:literal, $code:ident),)*) => {
        /// Why something failed. The names are stable, so programs may match on them.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum Reason {
            $($(#[$doc])* $variant,)*
        }

        impl Reason {
            /// Every reason that this version knows.
            pub const ALL: &[Reason] = &[$(Reason::$variant,)*];

            /// The name that `google.rpc.ErrorInfo` carries.
            pub fn name(self) -> &'static str {
                match self {
                    $(Reason::$variant => $name,)*
                }
            }

            /// The status code that a call which fails for this reason has.
            pub fn grpc_code(self) -> GrpcCode {
                match self {
                    $(Reason::$variant => GrpcCode::$code,)*
                }
            }
        }
    };
}

reasons! {
    /// A field is missing or makes no sense.
    InvalidRequest = ("INVALID_REQUEST", InvalidArgument),
    /// A tensor has an unknown type, or bytes that do not match its type and shape.
    InvalidTensor = ("INVALID_TENSOR", InvalidArgument),
    /// A shape has too many dimensions, or a size that cannot be counted.
    ShapeOverflow = ("SHAPE_OVERFLOW", InvalidArgument),
    /// Shapes do not fit the operation or the graph's inputs.
    ShapeMismatch = ("SHAPE_MISMATCH", InvalidArgument),
    /// Element types do not fit the operation or the graph's inputs.
    TypeMismatch = ("TYPE_MISMATCH", InvalidArgument),
    /// A graph has an unknown name, operation or attribute.
    InvalidGraph = ("INVALID_GRAPH", InvalidArgument),
    /// A graph's nodes depend on each other in a circle.
    GraphCycle = ("GRAPH_CYCLE", InvalidArgument),
    /// A node could overwrite a state tensor while another uses it.
    DataRace = ("DATA_RACE", InvalidArgument),
    /// A `Gather` index lies outside its axis.
    IndexOutOfRange = ("INDEX_OUT_OF_RANGE", InvalidArgument),
    /// A caller's kernel does not compile or load, or its arguments do not fit.
    InvalidKernel = ("INVALID_KERNEL", InvalidArgument),
    /// This lease, back end or card cannot do that.
    Unsupported = ("UNSUPPORTED", FailedPrecondition),
    /// The lease has no such tensor or graph.
    HandleNotFound = ("HANDLE_NOT_FOUND", NotFound),
    /// The handle already names something else.
    HandleInUse = ("HANDLE_IN_USE", AlreadyExists),
    /// The server knows no such lease.
    LeaseNotFound = ("LEASE_NOT_FOUND", NotFound),
    /// The lease was not renewed in time, was idle too long, or was ended by an admin.
    LeaseExpired = ("LEASE_EXPIRED", FailedPrecondition),
    /// The device's worker ended, and its leases with it.
    WorkerLost = ("WORKER_LOST", Aborted),
    /// The server has no such device.
    DeviceNotFound = ("DEVICE_NOT_FOUND", NotFound),
    /// The device has no working worker at the moment.
    DeviceUnavailable = ("DEVICE_UNAVAILABLE", Unavailable),
    /// The driver or a library refused a call.
    DeviceFault = ("DEVICE_FAULT", Internal),
    /// The device has no room.
    OutOfMemory = ("OUT_OF_MEMORY", ResourceExhausted),
    /// The user's quota of device memory has no room.
    QuotaExceeded = ("QUOTA_EXCEEDED", ResourceExhausted),
    /// The request is past a limit, and would be again.
    LimitExceeded = ("LIMIT_EXCEEDED", ResourceExhausted),
    /// Too much is queued; the same request may pass later.
    QueueFull = ("QUEUE_FULL", ResourceExhausted),
    /// An upload or download stopped before its last byte.
    TransferIncomplete = ("TRANSFER_INCOMPLETE", Aborted),
    /// No upload or download is open under that sequence number.
    TransferNotFound = ("TRANSFER_NOT_FOUND", NotFound),
    /// A command skipped a sequence number.
    OutOfSequence = ("OUT_OF_SEQUENCE", InvalidArgument),
    /// A newer command stream took over the lease.
    StreamFenced = ("STREAM_FENCED", Aborted),
    /// The command ran, but its reply is no longer kept.
    ReplyLost = ("REPLY_LOST", DataLoss),
    /// The caller withdrew the command.
    Cancelled = ("CANCELLED", Cancelled),
    /// The call's deadline passed.
    DeadlineExceeded = ("DEADLINE_EXCEEDED", DeadlineExceeded),
    /// The server wants a token, or does not know this one.
    Unauthenticated = ("UNAUTHENTICATED", Unauthenticated),
    /// This user may not do that.
    PermissionDenied = ("PERMISSION_DENIED", PermissionDenied),
    /// The client could not reach the server.
    Unreachable = ("UNREACHABLE", Unavailable),
    /// telegpu itself has a bug.
    Internal = ("INTERNAL", Internal),
    /// This version has no name for the failure.
    Unknown = ("UNKNOWN", Unknown),
    /// The server does not serve that model, or not that version.
    ModelNotFound = ("MODEL_NOT_FOUND", NotFound),
    /// A value of a model that runs in f16 is too large for that type.
    Overflow = ("OVERFLOW", InvalidArgument),
}

//! Builds and submits a GEMM.

use std::fmt;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use telegpu_graph::{DType, HostTensor, Result, TensorSpec, ops};
use telegpu_proto::command::{Reply, RunReport};
use telegpu_proto::v1::command::Kind;
use telegpu_proto::v1::{DataType, GemmRequest};

use crate::commands::{Purpose, Ticket};
use crate::lease::Lease;
use crate::pending::unexpected_reply;
use crate::{Operand, Pending, Tensor};

/// `alpha · A · B + beta · C`. The last two axes are the matrices, and those before them broadcast as batches.
///
/// Await it to get the result here, or keep the result on the device with [`resident`](Self::resident)
/// or [`write_to`](Self::write_to).
#[must_use = "nothing is sent until the product is awaited or submitted"]
pub struct Gemm {
    lease: Arc<Lease>,
    settings: ops::Gemm,
    operands: Vec<Operand>,
}

impl Gemm {
    pub(crate) fn new(lease: Arc<Lease>, a: Operand, b: Operand) -> Self {
        Self { lease, settings: ops::Gemm::default(), operands: vec![a, b] }
    }

    /// Adds C, which broadcasts to the result's shape.
    pub fn c(mut self, c: impl Into<Operand>) -> Self {
        self.operands.truncate(2);
        self.operands.push(c.into());
        self
    }

    /// Sets the factor of the product, which is 1 by default.
    pub fn alpha(mut self, alpha: f64) -> Self {
        self.settings.alpha = alpha;
        self
    }

    /// Sets the factor of C, which is 1 by default. With 0, C is not read.
    pub fn beta(mut self, beta: f64) -> Self {
        self.settings.beta = beta;
        self
    }

    /// Swaps the last two axes of A.
    pub fn trans_a(mut self, is_transposed: bool) -> Self {
        self.settings.trans_a = is_transposed;
        self
    }

    /// Swaps the last two axes of B.
    pub fn trans_b(mut self, is_transposed: bool) -> Self {
        self.settings.trans_b = is_transposed;
        self
    }

    /// Sets the scales that fp8 operands were divided by. The product is multiplied by both.
    pub fn scales(mut self, a: f64, b: f64) -> Self {
        self.settings.scale_a = a;
        self.settings.scale_b = b;
        self
    }

    /// Sets the type of an fp8 product and of its C, which is f32 by default, and may be f16 or bf16.
    pub fn output_dtype(mut self, dtype: DType) -> Self {
        self.settings.output_dtype = Some(dtype);
        self
    }

    /// Allows f32 operands to be rounded to TF32, which is several times faster on cards that have it.
    pub fn tf32(mut self, is_allowed: bool) -> Self {
        self.settings.tf32 = is_allowed;
        self
    }

    /// Queues the product, and the download of its result.
    pub fn submit(self) -> Result<Pending<(HostTensor, RunReport)>> {
        self.check_room()?;
        self.start()
    }

    fn start(mut self) -> Result<Pending<(HostTensor, RunReport)>> {
        let spec = self.result()?;
        let (ticket, download) = if self.lease.inline_room().take(&spec) {
            (self.send(0, Purpose::Call)?, None)
        } else {
            let (ticket, result) = self.send_to_new(spec, Purpose::Call)?;
            (ticket, Some(result.queue_download(None)?))
        };
        Ok(Pending::new(self.lease, ticket, async |reply| match (reply, download) {
            (Reply::Gemm { run, .. }, Some(download)) => Ok((download.await?, run)),
            (Reply::Gemm { result: Some(result), run }, None) => Ok((result, run)),
            _ => Err(unexpected_reply()),
        }))
    }

    /// Queues the product, and keeps its result on the device.
    pub fn resident(mut self) -> Result<Tensor> {
        self.check_room()?;
        Ok(self.send_to_new(self.result()?, Purpose::Write)?.1)
    }

    /// Works like [`resident`](Self::resident), but yields the tensor once it is computed, with a report of the run.
    pub fn submit_resident(mut self) -> Result<Pending<(Tensor, RunReport)>> {
        self.check_room()?;
        let (ticket, result) = self.send_to_new(self.result()?, Purpose::Call)?;
        Ok(Pending::new(self.lease, ticket, async |reply| match reply {
            Reply::Gemm { run, .. } => Ok((result, run)),
            _ => Err(unexpected_reply()),
        }))
    }

    /// Queues the product, and overwrites a tensor of the result's type and shape, which may be an operand.
    pub fn write_to(mut self, output: &Tensor) -> Result<Pending<RunReport>> {
        self.check_room()?;
        let ticket = self.send(output.handle_for(&self.lease, &self.result()?)?, Purpose::Write)?;
        output.note_write(&ticket);
        let pending = Pending::new(self.lease, ticket, async |reply| match reply {
            Reply::Gemm { run, .. } => Ok(run),
            _ => Err(unexpected_reply()),
        });
        Ok(pending.outliving_drop(true))
    }

    fn check_room(&self) -> Result<()> {
        self.lease.commands.check_room(Operand::host_bytes(&self.operands))
    }

    fn result(&self) -> Result<TensorSpec> {
        Ok(self.settings.shape(&self.operands.iter().map(Operand::spec).collect::<Vec<_>>())?.result)
    }

    fn send_to_new(&mut self, spec: TensorSpec, purpose: Purpose) -> Result<(Ticket, Tensor)> {
        let handle = self.lease.new_handle();
        let ticket = self.send(handle, purpose)?;
        // Operands that were uploaded for this product alone are freed ahead of whatever comes next.
        self.operands.clear();
        Ok((ticket.clone(), Tensor::new(&self.lease, handle, spec, ticket)))
    }

    fn send(&mut self, output_handle: u64, purpose: Purpose) -> Result<Ticket> {
        let mut operands = Operand::encode_all(&mut self.operands, &self.lease)?.into_iter();
        let request = GemmRequest {
            a: operands.next(),
            b: operands.next(),
            c: operands.next(),
            alpha: Some(self.settings.alpha),
            beta: Some(self.settings.beta),
            trans_a: self.settings.trans_a,
            trans_b: self.settings.trans_b,
            scale_a: Some(self.settings.scale_a),
            scale_b: Some(self.settings.scale_b),
            output_dtype: self.settings.output_dtype.map_or(0, |dtype| DataType::from(dtype).into()),
            tf32: self.settings.tf32,
            output_handle,
            ..Default::default()
        };
        self.lease.commands.submit(Kind::Gemm(request), purpose)
    }
}

impl IntoFuture for Gemm {
    type Output = Result<HostTensor>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let lease = self.lease.clone();
        Box::pin(async move { Ok(lease.call(Operand::host_bytes(&self.operands), || self.start()).await?.0) })
    }
}

impl fmt::Debug for Gemm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gemm").field("settings", &self.settings).field("operands", &self.operands).finish()
    }
}

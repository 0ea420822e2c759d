//! An input or an output as `config.pbtxt` declares it, which may give it another shape than the model does.

use telegpu_graph::{HostTensor, Result};

use super::section::Section;

/// Each shape has -1 for an extent that varies, and includes the batch axis.
#[derive(Clone)]
pub struct Declared {
    pub name: String,
    /// The name of a member of Triton's enum, such as `TYPE_FP32`.
    pub data_type: Option<String>,
    /// The shape that callers see.
    pub outer: Option<Vec<i64>>,
    /// The shape that the model has, if that is another.
    pub reshape: Option<Vec<i64>>,
}

impl Declared {
    pub(super) fn read(tensor: &mut Section, has_batch_axis: bool) -> anyhow::Result<Self> {
        let whole = |dims: Vec<i64>| Vec::from_iter(has_batch_axis.then_some(-1).into_iter().chain(dims));
        Ok(Self {
            name: tensor.text("name")?.unwrap_or_default(),
            data_type: tensor.text("data_type")?,
            outer: Some(tensor.list("dims")?).filter(|dims| !dims.is_empty()).map(whole),
            reshape: tensor.each("reshape", |reshape| reshape.list("shape"))?.pop().map(whole),
        })
    }

    /// Says whether its shapes can describe a tensor that the model gives this shape.
    pub fn fits(&self, shape: &[i64]) -> bool {
        let agree = |(&one, &other): (&i64, &i64)| one == other || one < 0 || other < 0;
        let varying = |shape: &[i64]| shape.iter().filter(|&&extent| extent < 0).count();
        let fixed = |shape: &[i64]| {
            shape.iter().filter(|&&extent| extent >= 0).try_fold(1_i64, |all, &one| all.checked_mul(one))
        };
        let Some(outer) = &self.outer else { return self.reshape.is_none() };
        let inner = self.reshape.as_ref().unwrap_or(outer);
        (varying(inner), fixed(inner)) == (varying(outer), fixed(outer))
            && inner.len() == shape.len()
            && inner.iter().zip(shape).all(agree)
    }

    pub fn for_model(&self, values: &mut HostTensor) -> Result<()> {
        convert(values, &self.outer, &self.reshape)
    }

    pub fn for_caller(&self, values: &mut HostTensor) -> Result<()> {
        convert(values, &self.reshape, &self.outer)
    }
}

/// The varying extents keep their order. A tensor of another shape is left as it is, for the model to judge.
fn convert(values: &mut HostTensor, from: &Option<Vec<i64>>, to: &Option<Vec<i64>>) -> Result<()> {
    let (Some(from), Some(to)) = (from, to) else { return Ok(()) };
    let pairs = || from.iter().zip(values.shape());
    if from.len() != values.shape().len()
        || pairs().any(|(&wanted, &extent)| wanted >= 0 && wanted as u64 != extent)
    {
        return Ok(());
    }
    let mut varying = pairs().filter(|(wanted, _)| **wanted < 0).map(|(_, &extent)| extent);
    let shape = to.iter().map(|&extent| u64::try_from(extent).ok().or_else(|| varying.next()).unwrap_or(1));
    let spec = values.spec().reshaped(Vec::from_iter(shape))?;
    *values = HostTensor::from_bytes(spec, values.bytes().clone())?;
    Ok(())
}

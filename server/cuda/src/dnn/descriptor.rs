//! Owns one of cuDNN's descriptors, which are the objects of its graph interface.

use std::ffi::c_void;

use cudarc::cudnn::sys::cudnnBackendAttributeType_t::*;
use cudarc::cudnn::sys::{
    cudnnBackendAttributeName_t as Name, cudnnBackendAttributeType_t, cudnnBackendDescriptor_t,
    cudnnBackendDescriptorType_t, cudnnBackendHeurMode_t, cudnnConvolutionMode_t, cudnnDataType_t,
    cudnnHandle_t, cudnnNanPropagation_t, cudnnPointwiseMode_t, cudnnReduceTensorOp_t,
};
use telegpu_graph::Result;

use crate::api::{Status, dnn, fetch};

#[repr(transparent)]
pub struct Descriptor(pub(super) cudnnBackendDescriptor_t);

// SAFETY: a descriptor belongs to no thread, and cuDNN only reads one that is finished.
unsafe impl Send for Descriptor {}
// SAFETY: as above.
unsafe impl Sync for Descriptor {}

#[repr(transparent)]
pub struct Handle(pub(super) cudnnHandle_t);

// SAFETY: any thread may use a handle, as long as no other does at the same time.
unsafe impl Send for Handle {}

/// An engine's notes are plain numbers, since a later cuDNN may have some that the bindings' enums lack.
#[derive(Default)]
#[repr(transparent)]
pub struct NumericalNote(pub u32);

#[derive(Default)]
#[repr(transparent)]
pub struct BehaviorNote(pub u32);

/// A type that attributes can have.
///
/// # Safety
/// It must be laid out as cuDNN expects of `TYPE`.
pub unsafe trait Element {
    const TYPE: cudnnBackendAttributeType_t;
}

macro_rules! elements {
    ($($rust:ty: $cudnn:ident,)*) => {$(
        // SAFETY: cudnn_graph.h pairs these types, and the wrappers are transparent.
        unsafe impl Element for $rust {
            const TYPE: cudnnBackendAttributeType_t = $cudnn;
        }
    )*};
}

elements! {
    bool: CUDNN_TYPE_BOOLEAN,
    u8: CUDNN_TYPE_CHAR,
    i64: CUDNN_TYPE_INT64,
    f32: CUDNN_TYPE_FLOAT,
    cudnnConvolutionMode_t: CUDNN_TYPE_CONVOLUTION_MODE,
    cudnnNanPropagation_t: CUDNN_TYPE_NAN_PROPOGATION,
    NumericalNote: CUDNN_TYPE_NUMERICAL_NOTE,
    BehaviorNote: CUDNN_TYPE_BEHAVIOR_NOTE,
    *mut c_void: CUDNN_TYPE_VOID_PTR,
    cudnnDataType_t: CUDNN_TYPE_DATA_TYPE,
    cudnnPointwiseMode_t: CUDNN_TYPE_POINTWISE_MODE,
    cudnnReduceTensorOp_t: CUDNN_TYPE_REDUCTION_OPERATOR_TYPE,
    cudnnBackendHeurMode_t: CUDNN_TYPE_HEUR_MODE,
    Descriptor: CUDNN_TYPE_BACKEND_DESCRIPTOR,
    Handle: CUDNN_TYPE_HANDLE,
}

impl Descriptor {
    pub fn new(kind: cudnnBackendDescriptorType_t) -> Result<Self> {
        // SAFETY: the call writes the handle.
        unsafe { fetch("make a descriptor", |raw| dnn::cudnnBackendCreateDescriptor(kind, raw)) }.map(Self)
    }

    pub fn with<T: Element>(self, name: Name, value: &T) -> Result<Self> {
        self.with_all(name, std::slice::from_ref(value))
    }

    pub fn with_all<T: Element>(self, name: Name, values: &[T]) -> Result<Self> {
        // SAFETY: the descriptor is live, and cuDNN checks that the attribute has this type.
        unsafe {
            dnn::cudnnBackendSetAttribute(self.0, name, T::TYPE, values.len() as i64, values.as_ptr().cast())
        }
        .or_fail("take an attribute")?;
        Ok(self)
    }

    /// Has cuDNN check the attributes, after which they cannot change.
    pub fn finished(self) -> Result<Self> {
        // SAFETY: the descriptor is live.
        unsafe { dnn::cudnnBackendFinalize(self.0) }.or_fail("accept a descriptor")?;
        Ok(self)
    }

    pub fn number(&self, name: Name) -> Result<i64> {
        let mut number = [0];
        self.read(name, Some(&mut number))?;
        Ok(number[0])
    }

    /// Returns an attribute's elements. cuDNN writes each into one that `blank` has made.
    pub fn get<T: Element>(&self, name: Name, blank: impl Fn() -> Result<T>) -> Result<Vec<T>> {
        self.get_up_to(self.read::<T>(name, None)?, name, blank)
    }

    pub fn get_up_to<T: Element>(
        &self,
        count: usize,
        name: Name,
        blank: impl Fn() -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut values = (0..count).map(|_| blank()).collect::<Result<Vec<_>>>()?;
        let written = self.read(name, Some(&mut values[..]).filter(|values| !values.is_empty()))?;
        values.truncate(written);
        Ok(values)
    }

    /// Returns how many elements were written or, without room for any, how many there are.
    fn read<T: Element>(&self, name: Name, values: Option<&mut [T]>) -> Result<usize> {
        let room = values.as_ref().map_or(0, |values| values.len() as i64);
        let values = values.map_or(std::ptr::null_mut(), |values| values.as_mut_ptr().cast());
        // SAFETY: the descriptor is live, there is room for that many values, and the call writes the count.
        let count = unsafe {
            fetch("give an attribute", |count| {
                dnn::cudnnBackendGetAttribute(self.0, name, T::TYPE, room, count, values)
            })
        };
        count.map(|count| count as usize)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: the descriptor is live, and not used again.
        unsafe { dnn::cudnnBackendDestroyDescriptor(self.0) };
    }
}

impl Handle {
    /// Makes a handle for the context that is current on this thread.
    pub fn new() -> Result<Self> {
        // SAFETY: the call writes the handle.
        unsafe { fetch("start", |raw| dnn::cudnnCreate(raw)) }.map(Self)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and not used again.
        unsafe { dnn::cudnnDestroy(self.0) };
    }
}

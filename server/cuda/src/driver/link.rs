//! What a module will take on the device, learned before it is loaded.

use std::ptr::null_mut;

use cudarc::driver::sys::CUjitInputType::CU_JIT_INPUT_PTX;
use telegpu_graph::Result;

use super::Device;
use crate::api::{Status, cu, fetch};

const ELF: &[u8] = b"\x7fELF";

/// Returns the size of a module's code, constants and globals. PTX is compiled for this, since only the compiler
/// can size its arrays.
pub fn module_bytes(_: &Device, image: &[u8]) -> Result<u64> {
    if image.starts_with(ELF) {
        return Ok(section_bytes(image));
    }
    let mut text = [image, b"\0"].concat();
    let mut size = 0;
    // SAFETY: the text ends in a NUL, each call writes its result, and the cubin lives until the state is destroyed.
    unsafe {
        let state = fetch("start its linker", |state| cu::cuLinkCreate_v2(0, null_mut(), null_mut(), state))?;
        let added = cu::cuLinkAddData_v2(
            state,
            CU_JIT_INPUT_PTX,
            text.as_mut_ptr().cast(),
            text.len(),
            c"kernel".as_ptr(),
            0,
            null_mut(),
            null_mut(),
        );
        let cubin = added
            .or_fail("compile a kernel")
            .and_then(|()| fetch("link a kernel", |cubin| cu::cuLinkComplete(state, cubin, &mut size)));
        let bytes = cubin.map(|cubin| section_bytes(std::slice::from_raw_parts(cubin.cast(), size)));
        cu::cuLinkDestroy(state);
        bytes
    }
}

/// Adds up the sizes of a 64-bit ELF file's sections, among them those that take no room in the file.
fn section_bytes(cubin: &[u8]) -> u64 {
    const TABLE: usize = 0x28;
    const COUNT: usize = 0x3c;
    const ENTRY_BYTES: usize = 64;
    const SIZE_FIELD: usize = 0x20;
    let word = |at: usize| Some(u64::from_le_bytes(*cubin.get(at..)?.first_chunk()?));
    let table = word(TABLE).unwrap_or(0) as usize;
    let count = word(COUNT).unwrap_or(0) as u16;
    let sizes = (0..usize::from(count))
        .map_while(|section| word(table.checked_add(section * ENTRY_BYTES + SIZE_FIELD)?));
    sizes.fold(0, u64::saturating_add)
}

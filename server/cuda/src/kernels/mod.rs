//! The built-in kernels of `kernels/`, and their arguments.

mod gather;
mod lines;
mod map;

use telegpu_graph::{Domain, Result};

use crate::driver::{Device, Geometry, Kernel, Module};

const THREADS: u32 = 256;
/// Past this, each thread takes several pieces.
const MAX_BLOCKS: u64 = 1 << 20;

pub struct BuiltIns {
    map: ByDomain,
    lines: ByDomain,
    gather: Kernel,
}

struct ByDomain([Kernel; 3]);

impl BuiltIns {
    pub fn load(device: &Device) -> Result<Self> {
        let by_domain = |name: &str, ptx: &str| {
            let module = Module::load(device, ptx.as_bytes())?;
            let kernel = |domain| module.kernel(&format!("{name}_{domain}"));
            Ok(ByDomain([kernel("f32")?, kernel("f64")?, kernel("int")?]))
        };
        Ok(Self {
            map: by_domain("map", include_str!("../../kernels/map.ptx"))?,
            lines: by_domain("lines", include_str!("../../kernels/lines.ptx"))?,
            gather: Module::load(device, include_bytes!("../../kernels/gather.ptx"))?.kernel("gather")?,
        })
    }

    pub fn all(&self) -> impl Iterator<Item = &Kernel> {
        self.map.0.iter().chain(&self.lines.0).chain([&self.gather])
    }
}

impl ByDomain {
    fn get(&self, domain: Domain) -> &Kernel {
        &self.0[domain as usize]
    }
}

fn blocks_for(pieces: u64, pieces_per_block: u32, threads: u32) -> Geometry {
    let blocks = pieces.div_ceil(pieces_per_block.into()).min(MAX_BLOCKS) as u32;
    Geometry { grid: [blocks, 1, 1], block: [threads, 1, 1], shared_bytes: 0 }
}

#[cfg(test)]
mod tests {
    use telegpu_graph::DType;
    use telegpu_graph::ops::Elementwise;

    fn names_in(source: &str, name: &str) -> String {
        let (_, rest) = source.split_once(&format!("enum {name} {{")).unwrap();
        format!("[{}]", Vec::from_iter(rest[..rest.find('}').unwrap()].split_whitespace()).join(" "))
    }

    #[test]
    fn the_kernels_number_types_and_functions_as_rust_does() {
        assert_eq!(
            names_in(include_str!("../../kernels/map.cu"), "Function"),
            format!("{:?}", Elementwise::ALL)
        );
        assert_eq!(
            names_in(include_str!("../../kernels/elements.cuh"), "DType"),
            format!("{:?}", DType::ALL)
        );
        assert_eq!(DType::ALL.map(|dtype| dtype as usize), std::array::from_fn(|number| number));
    }

    #[test]
    fn the_kernels_take_arguments_of_the_size_that_rust_passes() {
        for (ptx, size) in [
            (include_str!("../../kernels/map.ptx"), size_of::<super::map::Arguments>()),
            (include_str!("../../kernels/lines.ptx"), size_of::<super::lines::Arguments>()),
            (include_str!("../../kernels/gather.ptx"), size_of::<super::gather::Arguments>()),
        ] {
            assert_eq!(
                ptx.matches(&format!("_param_0[{size}]")).count(),
                ptx.matches(".entry").count(),
                "{size}"
            );
        }
    }
}

//! Gives every step of a sliding window its taps, as further axes of a tensor that needs no memory.

use telegpu_graph::ops::Slide;
use telegpu_graph::{Result, Scalar, dense_strides};

use super::builder::Builder;
use super::formula::of;
use crate::ir::Affine;
use crate::ir::dataflow::{Primitive, Tensor, Window};

impl Builder {
    /// Slides over the axes from `first` on, which give way to all of the steps and then all of the taps. A tap outside
    /// the tensor is `fill`.
    pub fn windows(
        &mut self,
        tensor: Tensor,
        first: usize,
        slides: &[Slide],
        fill: Scalar,
    ) -> Result<Tensor> {
        let source = self.shape(tensor);
        let end = first + slides.len();
        let extents = slides.iter().map(|slide| slide.steps).chain(slides.iter().map(|slide| slide.taps));
        let shape = Vec::from_iter(
            source[..first].iter().copied().chain(extents).chain(source[end..].iter().copied()),
        );
        let coordinate = |axis: usize| {
            let mut coordinate = Affine::new(0, vec![0; shape.len()]);
            match axis.checked_sub(first).and_then(|spatial| slides.get(spatial)) {
                Some(slide) => {
                    coordinate.offset = -slide.before;
                    coordinate.strides[axis] = slide.stride as i64;
                    coordinate.strides[axis + slides.len()] = slide.dilation as i64;
                }
                None => coordinate.strides[if axis < first { axis } else { axis + slides.len() }] = 1,
            }
            coordinate
        };
        let coordinates = Vec::from_iter((0..source.len()).map(coordinate));
        self.window(tensor, &shape, Window { coordinates, fill })
    }

    /// A window that stays inside its tensor is a mere view.
    pub fn window(&mut self, tensor: Tensor, shape: &[u64], window: Window) -> Result<Tensor> {
        let source = self.shape(tensor);
        let spec = self.spec(tensor).reshaped(shape)?;
        let is_inside = |(coordinate, &extent): (&Affine, &u64)| {
            let (lowest, highest) = coordinate.span(shape.iter().map(|&extent| 0..extent));
            lowest >= 0 && highest < extent.into()
        };
        if window.coordinates.iter().zip(&source).all(is_inside) {
            let position = Affine::new(0, dense_strides(&source)).at(&window.coordinates);
            return self.view(tensor, shape, position);
        }
        Ok(self.add(Primitive::Window(Box::new(window)), &[tensor], spec))
    }

    /// Returns where each tap lies, for a slide whose steps and taps are at these axes of a tensor of that rank.
    pub fn taps(&mut self, slide: &Slide, [steps, taps]: [usize; 2], rank: usize) -> Result<Tensor> {
        let step = self.positions_along(steps, slide.steps, rank)?;
        let tap = self.positions_along(taps, slide.taps, rank)?;
        self.compute(of(step) * slide.stride + of(tap) * slide.dilation - slide.before)
    }
}

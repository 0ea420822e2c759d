//! The ways in which a caller can write a shape.

use crate::{Result, refuse};

/// The length of one axis, as a `usize`, a `u64` or a plain literal.
pub trait Extent: Copy {
    /// Fails if the number is negative.
    fn to_extent(self) -> Result<u64>;
}

impl Extent for u64 {
    fn to_extent(self) -> Result<u64> {
        Ok(self)
    }
}

impl Extent for usize {
    fn to_extent(self) -> Result<u64> {
        Ok(self as u64)
    }
}

/// A literal that nothing else gives a type is an `i32`.
impl Extent for i32 {
    fn to_extent(self) -> Result<u64> {
        match self.try_into() {
            Ok(extent) => Ok(extent),
            Err(_) => refuse!(InvalidTensor, "an axis cannot have the length {self}; give each in full"),
        }
    }
}

/// An array, a slice or a `Vec` of [`Extent`]s, outermost first. `[]` is the shape of a scalar.
pub trait IntoShape {
    /// Fails if an extent is negative.
    fn into_shape(self) -> Result<Vec<u64>>;
}

impl<T: Extent> IntoShape for &[T] {
    fn into_shape(self) -> Result<Vec<u64>> {
        self.iter().map(|extent| extent.to_extent()).collect()
    }
}

impl<T: Extent> IntoShape for Vec<T> {
    fn into_shape(self) -> Result<Vec<u64>> {
        self.into_iter().map(T::to_extent).collect()
    }
}

impl<T: Extent> IntoShape for &Vec<T> {
    fn into_shape(self) -> Result<Vec<u64>> {
        self[..].into_shape()
    }
}

/// Only one type of empty array is a shape, so that `[]` needs no annotation.
macro_rules! arrays {
    ($(impl$(<$generic:ident>)? for $array:ty;)*) => {$(
        impl$(<$generic: Extent>)? IntoShape for $array {
            fn into_shape(self) -> Result<Vec<u64>> {
                self[..].into_shape()
            }
        }

        impl$(<$generic: Extent>)? IntoShape for &$array {
            fn into_shape(self) -> Result<Vec<u64>> {
                self[..].into_shape()
            }
        }
    )*};
}

arrays! {
    impl for [u64; 0];
    impl<T> for [T; 1];
    impl<T> for [T; 2];
    impl<T> for [T; 3];
    impl<T> for [T; 4];
    impl<T> for [T; 5];
    impl<T> for [T; 6];
    impl<T> for [T; 7];
    impl<T> for [T; 8];
}

#[cfg(test)]
mod tests {
    use crate::{Dim, HostTensor};

    #[test]
    fn a_shape_is_taken_as_programs_have_it() {
        let values = [0_f32; 6];
        let rows: usize = 2;
        let first = HostTensor::new([2, 3], values).unwrap();
        for other in [
            HostTensor::new([rows, 3], values),
            HostTensor::new(vec![2_u64, 3], values),
            HostTensor::new(first.shape(), values),
            HostTensor::new(first.dims(), values),
        ] {
            assert_eq!(other.unwrap().dims(), [2_usize, 3]);
        }
        assert!(HostTensor::new([], [1_f32]).unwrap().shape().is_empty());
        assert!(HostTensor::new([-1, 3], values).unwrap_err().message().contains("the length -1"));
        assert_eq!([Dim::from(rows), 2.into()], [Dim::Fixed(2), Dim::Fixed(2)]);
    }
}

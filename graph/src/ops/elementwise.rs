//! Operations that treat each element alone, and what each computes.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use serde::{Deserialize, Serialize};

use super::Inputs;
use super::attributes::{Attributes, required};
use super::signature::{MANY, Resolved, Row, Signature};
use super::type_rule::{Accepts, common_dtype};
use crate::{DType, Dims, Domain, Result, TensorSpec, broadcast, refuse};

macro_rules! functions {
    (plain: $($plain:ident)*; others: $($other:ident)*;) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        pub enum Elementwise {
            $($plain,)*
            $($other,)*
        }

        impl Elementwise {
            pub const ALL: &[Self] = &[$(Self::$plain,)* $(Self::$other,)*];
            /// These functions are operations of their own name, with no attribute and a fixed count of inputs.
            pub(super) const PLAIN: &[(&str, Self)] = &[$((stringify!($plain), Self::$plain),)*];

            /// Calls `work` from a separate branch for each function, so that it is compiled for that one alone.
            #[inline(always)]
            pub fn specialise(self, work: impl FnOnce(Self)) {
                match self {
                    $(Self::$plain => work(Self::$plain),)*
                    $(Self::$other => work(Self::$other),)*
                }
            }
        }
    };
}

functions! {
    plain: Add Sub Mul Div Pow Equal Less LessOrEqual Greater GreaterOrEqual And Or Where
        Not Neg Abs Relu Reciprocal Floor Ceil Sqrt Exp Log Sigmoid Tanh Erf Sin Cos
        Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Log1p Expm1 Round Sign BitwiseAnd BitwiseOr BitwiseXor BitwiseNot;
    others: Min Max Clip Gelu GeluTanh Cast ShiftLeft ShiftRight Modulo Remainder;
}

use Elementwise::*;

fn gelu(given: &mut Attributes) -> Result<Elementwise> {
    Ok(given.choice("approximate", &[("none", Gelu), ("tanh", GeluTanh)])?.unwrap_or(Gelu))
}

fn shift(given: &mut Attributes) -> Result<Elementwise> {
    required(given.choice("direction", &[("LEFT", ShiftLeft), ("RIGHT", ShiftRight)])?, "direction")
}

impl Elementwise {
    pub fn arity(self) -> usize {
        match self {
            Where | Clip => 3,
            Add | Sub | Mul | Div | Pow | Min | Max | And | Or | Modulo | Remainder => 2,
            BitwiseAnd | BitwiseOr | BitwiseXor | ShiftLeft | ShiftRight => 2,
            _ if self.compares() => 2,
            _ => 1,
        }
    }

    pub fn compares(self) -> bool {
        matches!(self, Equal | Less | LessOrEqual | Greater | GreaterOrEqual)
    }

    pub fn is_transcendental(self) -> bool {
        matches!(self, Pow | Exp | Log | Sigmoid | Tanh | Erf | Sin | Cos | Gelu | GeluTanh)
            || matches!(self, Tan | Asin | Acos | Atan | Sinh | Cosh | Asinh | Acosh | Atanh | Log1p | Expm1)
    }

    /// Whether the smallest difference in an operand can make a large one in the result.
    pub fn jumps(self) -> bool {
        self.compares() || matches!(self, Floor | Ceil | Round | Sign | Modulo | Remainder)
    }

    /// Returns the type in which the function is computed. A boolean operand fits any, so then the result decides.
    pub fn domain(self, operands: &[DType], result: DType) -> Domain {
        let leading = operands[usize::from(self == Where)];
        if leading == DType::Bool { result.domain() } else { leading.domain() }
    }

    /// Computes one element, before it is rounded to the result's type. Operands past the arity are ignored.
    #[inline(always)]
    pub fn of_floats(self, x: f64, y: f64, z: f64) -> f64 {
        let choose = |takes_first: bool, first, second| if takes_first { first } else { second };
        let min = |x: f64, y| choose(x < y || x.is_nan(), x, y);
        let max = |x: f64, y| choose(x > y || x.is_nan(), x, y);
        match self {
            Add => x + y,
            Sub => x - y,
            Mul => x * y,
            Div => x / y,
            Pow => x.powf(y),
            Min => min(x, y),
            Max => max(x, y),
            Clip => min(max(x, y), z),
            Where => choose(x != 0.0, y, z),
            Neg => -x,
            Abs => x.abs(),
            Relu => choose(x < 0.0, 0.0, x),
            Reciprocal => 1.0 / x,
            Floor => x.floor(),
            Ceil => x.ceil(),
            Sqrt => x.sqrt(),
            Exp => x.exp(),
            Log => x.ln(),
            Sigmoid => 1.0 / (1.0 + (-x).exp()),
            Tanh => x.tanh(),
            Erf => libm::erf(x),
            Sin => x.sin(),
            Cos => x.cos(),
            Tan => x.tan(),
            Asin => x.asin(),
            Acos => x.acos(),
            Atan => x.atan(),
            Sinh => x.sinh(),
            Cosh => x.cosh(),
            Asinh => libm::asinh(x),
            Acosh => libm::acosh(x),
            Atanh => libm::atanh(x),
            Log1p => x.ln_1p(),
            Expm1 => x.exp_m1(),
            Round => x.round_ties_even(),
            Sign => choose(x == 0.0, 0.0, x.signum()),
            Remainder => x % y,
            Modulo => match x % y {
                0.0 => 0_f64.copysign(y),
                rest => choose((rest < 0.0) == (y < 0.0), rest, rest + y),
            },
            Gelu => 0.5 * x * (1.0 + libm::erf(x * FRAC_1_SQRT_2)),
            GeluTanh => {
                0.5 * x * (1.0 + (FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * (x + 0.044715 * x * x * x)).tanh())
            }
            Cast => x,
            _ => self.decide(x, y, 0.0).into(),
        }
    }

    /// Integers wrap around. Division truncates, and by zero it gives 0 and leaves all as the remainder.
    #[inline(always)]
    pub fn of_ints(self, x: i64, y: i64, z: i64) -> i64 {
        match self {
            Add => x.wrapping_add(y),
            Sub => x.wrapping_sub(y),
            Mul => x.wrapping_mul(y),
            Div if y == 0 => 0,
            Div => x.wrapping_div(y),
            Pow if y < 0 && x.unsigned_abs() != 1 => 0,
            Pow => (0..64).rev().fold(1_i64, |power, bit| {
                power.wrapping_mul(power).wrapping_mul(if y >> bit & 1 == 1 { x } else { 1 })
            }),
            Min => x.min(y),
            Max => x.max(y),
            Clip => x.max(y).min(z),
            Where if x != 0 => y,
            Where => z,
            Neg => x.wrapping_neg(),
            Abs => x.wrapping_abs(),
            Relu => x.max(0),
            Sign => x.signum(),
            Remainder | Modulo if y == 0 => x,
            Remainder => x.wrapping_rem(y),
            Modulo => match x.wrapping_rem(y) {
                rest if rest != 0 && (rest < 0) != (y < 0) => rest + y,
                rest => rest,
            },
            BitwiseAnd => x & y,
            BitwiseOr => x | y,
            BitwiseXor => x ^ y,
            BitwiseNot => !x,
            ShiftLeft => x.unbounded_shl(y.try_into().unwrap_or(u32::MAX)),
            ShiftRight => x.unbounded_shr(y.try_into().unwrap_or(u32::MAX)),
            Cast => x,
            _ => self.decide(x, y, 0).into(),
        }
    }

    /// The functions that are not named here give the same bits as for an i64.
    #[inline(always)]
    pub fn of_u64s(self, x: u64, y: u64, z: u64) -> u64 {
        match self {
            Div => x.checked_div(y).unwrap_or(0),
            Remainder | Modulo => x.checked_rem(y).unwrap_or(x),
            Min => x.min(y),
            Max => x.max(y),
            Clip => x.max(y).min(z),
            Abs | Relu => x,
            Sign => x.min(1),
            ShiftRight => x.unbounded_shr(y.try_into().unwrap_or(u32::MAX)),
            _ if self.compares() => self.decide(x, y, 0).into(),
            _ => self.of_ints(x as i64, y as i64, z as i64) as u64,
        }
    }

    /// Computes a comparison or a logical function.
    #[inline(always)]
    pub fn decide<T: PartialOrd>(self, x: T, y: T, zero: T) -> bool {
        match self {
            Equal => x == y,
            Less => x < y,
            LessOrEqual => x <= y,
            Greater => x > y,
            GreaterOrEqual => x >= y,
            And => x != zero && y != zero,
            Or => x != zero || y != zero,
            _ => x == zero,
        }
    }

    fn result_dtype(self, inputs: &[DType]) -> Result<DType> {
        let dtype = match self {
            Where => common_dtype(&inputs[..1], Accepts::Booleans)
                .and(common_dtype(&inputs[1..], Accepts::NumbersOrBooleans)),
            Pow if inputs[0].is_integer() && !inputs[1].is_integer() => refuse!(
                TypeMismatch,
                "the base is {} and the exponent {}; cast the base",
                inputs[0],
                inputs[1]
            ),
            Pow => {
                common_dtype(&inputs[1..], Accepts::Numbers).and(common_dtype(&inputs[..1], Accepts::Numbers))
            }
            Equal => common_dtype(inputs, Accepts::NumbersOrBooleans),
            Not | And | Or => common_dtype(inputs, Accepts::Booleans),
            BitwiseAnd | BitwiseOr | BitwiseXor | BitwiseNot | ShiftLeft | ShiftRight => {
                common_dtype(inputs, Accepts::Integers)
            }
            Neg | Abs | Relu | Sign => common_dtype(inputs, Accepts::Numbers),
            _ if self.arity() > 1 => common_dtype(inputs, Accepts::Numbers),
            _ => common_dtype(inputs, Accepts::Floats),
        }?;
        Ok(if self.compares() { DType::Bool } else { dtype })
    }
}

impl Signature for Elementwise {
    type Work = Self;

    /// The plain functions need no row.
    const ROWS: &[Row<Self>] = &[
        ("Min", 1..=MANY, |_| Ok(Min)),
        ("Max", 1..=MANY, |_| Ok(Max)),
        ("Clip", 1..=3, |_| Ok(Clip)),
        ("Gelu", 1..=1, gelu),
        ("BitShift", 2..=2, shift),
        ("Mod", 2..=2, |given| Ok(if given.flag("fmod")? { Remainder } else { Modulo })),
    ];

    fn dtype(&self, inputs: &[DType], _: usize) -> DType {
        if self.compares() { DType::Bool } else { inputs[usize::from(*self == Where)] }
    }

    fn resolve(&self, inputs: &Inputs) -> Result<(TensorSpec, Resolved<Self::Work>)> {
        let dtype = self.result_dtype(&inputs.dtypes())?;
        let specs = inputs.specs();
        let shape =
            specs.iter().try_fold(Vec::new(), |shape, input| broadcast_or_refuse(&shape, input.shape()))?;
        let resolved = match (self, specs.len()) {
            (Min | Max | Clip, 1) => Resolved::Alias,
            (Clip, 2) => Resolved::Computed(if inputs.get(1).is_some() { Max } else { Min }),
            _ => Resolved::Computed(*self),
        };
        Ok((TensorSpec::new(dtype, shape)?, resolved))
    }
}

pub(super) fn broadcast_or_refuse(left: &[u64], right: &[u64]) -> Result<Vec<u64>> {
    match broadcast(left, right) {
        Some(shape) => Ok(shape),
        None => refuse!(
            ShapeMismatch,
            "{} and {} do not broadcast: counted from the right, each pair of extents must be equal or hold a 1",
            Dims(left),
            Dims(right)
        ),
    }
}

pub(super) fn check_broadcasts(name: &str, shape: &[u64], target: &[u64]) -> Result<()> {
    if broadcast(shape, target).as_deref() != Some(target) {
        refuse!(ShapeMismatch, "{name} is {}, but it must broadcast to {}", Dims(shape), Dims(target));
    }
    Ok(())
}

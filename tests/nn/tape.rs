//! Reverse-mode differentiation of `f64` scalars, so that a reference is only its formula.

use std::cell::RefCell;
use std::iter::Sum;
use std::ops::{Add, Div, Mul, Sub};

thread_local! {
    /// For each number of this thread, the numbers that it was computed from, with the slopes.
    static TAPE: RefCell<Vec<[(usize, f64); 2]>> = RefCell::default();
}

#[derive(Clone, Copy)]
pub struct Number {
    pub value: f64,
    index: usize,
}

impl Number {
    pub fn new(value: f64) -> Self {
        Self::derived(value, [(0, 0.0); 2])
    }

    fn derived(value: f64, sources: [(usize, f64); 2]) -> Self {
        TAPE.with_borrow_mut(|tape| {
            tape.push(sources);
            Self { value, index: tape.len() - 1 }
        })
    }

    /// A function of this number, given its value and its slope here.
    pub fn apply(self, value: f64, slope: f64) -> Self {
        Self::derived(value, [(self.index, slope), (0, 0.0)])
    }

    pub fn exp(self) -> Self {
        self.apply(self.value.exp(), self.value.exp())
    }

    pub fn ln(self) -> Self {
        self.apply(self.value.ln(), self.value.recip())
    }

    pub fn sqrt(self) -> Self {
        self.apply(self.value.sqrt(), 0.5 / self.value.sqrt())
    }

    /// Empties the tape, and returns the function that gives this number's derivative by any earlier one.
    pub fn derivatives(self) -> impl Fn(&Number) -> f64 {
        let tape = TAPE.take();
        let mut derivatives = vec![0.0; tape.len()];
        derivatives[self.index] = 1.0;
        for (index, sources) in tape.iter().enumerate().rev() {
            for &(source, slope) in sources {
                derivatives[source] += slope * derivatives[index];
            }
        }
        move |number| derivatives[number.index]
    }
}

macro_rules! operators {
    ($($trait:ident::$method:ident: |$a:pat_param, $b:pat_param| $slopes:expr;)+) => {$(
        impl $trait for Number {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                let ($a, $b) = (self.value, other.value);
                let [first, second] = $slopes;
                Self::derived(self.value.$method(other.value), [(self.index, first), (other.index, second)])
            }
        }

        impl $trait<f64> for Number {
            type Output = Self;

            fn $method(self, other: f64) -> Self {
                self.$method(Self::new(other))
            }
        }
    )+};
}

operators! {
    Add::add: |_, _| [1.0, 1.0];
    Sub::sub: |_, _| [1.0, -1.0];
    Mul::mul: |a, b| [b, a];
    Div::div: |a, b| [1.0 / b, -a / (b * b)];
}

impl Sum for Number {
    fn sum<I: Iterator<Item = Self>>(terms: I) -> Self {
        terms.fold(Self::new(0.0), Add::add)
    }
}

pub fn dot(left: &[Number], right: &[Number]) -> Number {
    assert_eq!(left.len(), right.len());
    left.iter().zip(right).map(|(&left, &right)| left * right).sum()
}

/// `log(sum(exp(scores)))`, of scores that are too small to overflow.
pub fn log_sum(scores: &[Number]) -> Number {
    scores.iter().map(|score| score.exp()).sum::<Number>().ln()
}

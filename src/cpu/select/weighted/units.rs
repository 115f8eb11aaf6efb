//! Weights as whole numbers of a row's unit, by the steps of [`crate::problem::Weights`]. A weight travels as the
//! bits of a float64.

/// The exponent of the weights that take 63 bits.
#[derive(Clone, Copy)]
pub struct Unit(u32);

#[inline(always)]
fn exponent(weight: u64) -> u32 {
    ((weight >> 52) as u32).max(1)
}

fn log_ceil(n: usize) -> u32 {
    n.next_power_of_two().ilog2()
}

impl Unit {
    /// No sum of `n` weights overflows in this unit.
    pub fn coarse(heaviest: u64, n: usize) -> Self {
        Self(exponent(heaviest) + log_ceil(n))
    }

    /// The least unit in which the total is sure to fit.
    pub fn fine(heaviest: u64, n: usize, coarse_total: u64) -> Self {
        Self(exponent(heaviest) + log_ceil(n).saturating_sub(coarse_total.leading_zeros()))
    }

    /// Rounded up, so that no positive weight is lost.
    #[inline(always)]
    pub fn count(self, weight: u64) -> u64 {
        let exponent = exponent(weight);
        let digits = (weight - (u64::from(exponent - 1) << 52)) << 10;
        if weight == 0 { 0 } else { ((digits - 1) >> self.0.wrapping_sub(exponent).min(63)) + 1 }
    }
}

/// The least positive sum whose share of the total rounds to q or more, in float32 or float64.
pub fn wanted_sum(q: f64, is_single: bool, total: u64) -> u64 {
    if q <= 0.5f64.powi(65) {
        return 1;
    }
    // Halfway to q's predecessor, as a float with one more bit than a float64.
    let half_step = if is_single { 1 << 29 } else { 1 };
    let halfway = 2 * q.to_bits() - half_step;
    let digits = halfway % (1 << 53) + (1 << 53);
    let tie_reaches_q = q.to_bits() & half_step == 0;
    let product = u128::from(total) * u128::from(digits);
    ((product - u128::from(tie_reaches_q)) >> (1076 - (halfway >> 53))) as u64 + 1
}

#[cfg(test)]
mod tests {
    use super::wanted_sum;

    #[test]
    fn the_wanted_sum_is_the_first_whose_share_rounds_to_q() {
        // Shares of 2^25 and 2^26 can lie halfway between two float32.
        for total in [1, 2, 3, 10, 1000, 1 << 25, 1 << 26, 3 << 25] {
            for q in (0..=1000).map(|i| f64::from(i) / 1000.0) {
                let share = |sum| sum as f64 / total as f64;
                let sum = wanted_sum(q, false, total);
                assert!(share(sum) >= q && (sum == 1 || share(sum - 1) < q), "{q} of {total}");
                let (q, sum) = (q as f32, wanted_sum(f64::from(q as f32), true, total));
                assert!(
                    share(sum) as f32 >= q && (sum == 1 || (share(sum - 1) as f32) < q),
                    "{q} of {total}"
                );
            }
        }
    }
}

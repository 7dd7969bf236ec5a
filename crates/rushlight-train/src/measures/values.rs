//! How well predicted values follow the right ones.

/// The correlation of their ranks. It is NaN if either side has only one value.
pub(crate) fn spearman(one: &[f64], other: &[f64]) -> f64 {
    let middle = (one.len() as f64 - 1.0) / 2.0;
    let [one, other] =
        [one, other].map(|it| Vec::from_iter(ranks(it).into_iter().map(|rank| rank - middle)));
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    dot(&one, &other) / (dot(&one, &one) * dot(&other, &other)).sqrt()
}

/// From 0. Equal values share the mean of their ranks.
fn ranks(values: &[f64]) -> Vec<f64> {
    let mut order = Vec::from_iter(0..values.len());
    order.sort_by(|&one, &other| values[one].total_cmp(&values[other]));
    let (mut ranks, mut before) = (vec![0.0; values.len()], 0);
    for equal in order.chunk_by(|&one, &other| values[one] == values[other]) {
        equal.iter().for_each(|&at| ranks[at] = before as f64 + (equal.len() - 1) as f64 / 2.0);
        before += equal.len();
    }
    ranks
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ties_share_their_rank() {
        // The ranks are 0, 1.5, 1.5, 3 and 0, 2, 1, 3.
        let found = spearman(&[1.0, 2.0, 2.0, 9.0], &[0.1, 0.7, 0.3, 0.8]);
        assert!((found - 4.5 / 22.5f64.sqrt()).abs() < 1e-12, "{found}");
        assert_eq!(spearman(&[1.0, 2.0, 3.0], &[9.0, 4.0, -1.0]), -1.0);
        assert!(spearman(&[1.0, 1.0], &[1.0, 2.0]).is_nan());
    }
}

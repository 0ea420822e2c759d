//! Small products that share their left operand run as one.

use rand::SeedableRng;
use rand::rngs::SmallRng;
use telegpu_client::DType::*;
use telegpu_client::GraphBuilder;
use telegpu_reference::Array;

use crate::support::{Backend, Server, on_both_backends};

on_both_backends!(merged_products_are_exact, a_product_sees_the_weights_as_an_earlier_write_left_them);

async fn merged_products_are_exact(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let random = &mut SmallRng::seed_from_u64(3);
    for case in 0..16_usize {
        let dtype = [F32, F16][case % 2];
        let [has_bias, is_transposed, has_relu] = [2, 4, 8].map(|bit| case & bit != 0);
        let x = Array::small_integers(random, &[2, 5, 24]);
        let builder = GraphBuilder::default();
        let bind =
            |name: String, array: &Array| builder.bound(&name, &gpu.upload(&array.tensor(dtype)).unwrap());
        let left = bind("x".to_owned(), &x);
        let mut expected = Vec::new();
        // The fifth has no room in the first group, and the rows of the last would not be aligned.
        for (number, width) in [16, 8, 32, 8, 16, 3].into_iter().enumerate() {
            let weights = Array::small_integers(random, &[24, width]);
            let bias = Array::small_integers(random, &[width]);
            let right = bind(format!("w{number}"), &weights.transposed(is_transposed));
            let mut product = left.matmul(if is_transposed { right.transpose(&[1, 0]) } else { right });
            let mut reference = x.matmul(&weights);
            if has_bias {
                product = product + bind(format!("b{number}"), &bias);
                reference = reference.zip(&bias, |product, bias| product + bias);
            }
            if has_relu {
                product = product.relu();
                reference = reference.map(|value| value.max(0.0));
            }
            (product + product).output(&format!("y{number}"));
            expected.push(reference.map(|value| 2.0 * value));
        }
        let outputs = gpu.build_graph(&builder).unwrap().launch().await.unwrap();
        for (number, expected) in expected.iter().enumerate() {
            let result = outputs.get(&format!("y{number}")).unwrap();
            assert_eq!(
                (result.shape(), result.to_f64_vec()),
                (&expected.shape[..], expected.values.clone()),
                "case {case}"
            );
        }
    }
}

async fn a_product_sees_the_weights_as_an_earlier_write_left_them(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let random = &mut SmallRng::seed_from_u64(4);
    let [x, first, second] = [(); 3].map(|()| Array::small_integers(random, &[8, 8]));
    let builder = GraphBuilder::default();
    let bind = |name, array: &Array| builder.bound(name, &gpu.upload(&array.tensor(F32)).unwrap());
    let left = bind("x", &x);
    let state = bind("second", &second);
    let early = left.matmul(bind("first", &first));
    (left.matmul(state.assign(early)) + early).output("y");
    let outputs = gpu.build_graph(&builder).unwrap().launch().await.unwrap();
    let early = x.matmul(&first);
    assert_eq!(
        outputs.get("y").unwrap().to_f64_vec(),
        x.matmul(&early).zip(&early, |late, early| late + early).values
    );
}

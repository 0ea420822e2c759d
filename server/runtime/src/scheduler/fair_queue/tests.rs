//! Tests that the fair queue shares time by weight, and keeps to its window.

use futures_util::FutureExt;
use futures_util::future::join_all;

use super::*;

fn milliseconds(count: u64) -> Duration {
    Duration::from_millis(count)
}

fn window(least: usize, most: usize, time: Duration) -> Arc<FairQueue> {
    FairQueue::new(Window { least, most, time, shared_time: time })
}

/// Returns the milliseconds that each user has had once the device has worked for 1,200. Each user is given
/// as a weight, a count of requests, and a request's estimated and real milliseconds.
async fn shares(users: [(f64, usize, u64, u64); 2]) -> [u64; 2] {
    let queue = window(1, 1, Duration::ZERO);
    let had = Mutex::new([0; 2]);
    let accounts = users.map(|(weight, ..)| User::for_test(weight));
    let first = queue.turn(&User::for_test(1.0), Duration::ZERO).await;
    let requests = (0..2).flat_map(|user| vec![user; users[user].1]).map(async |user| {
        let mut turn = queue.turn(&accounts[user], milliseconds(users[user].2)).await;
        turn.bill = milliseconds(users[user].3);
        let had = &mut *had.lock();
        had[user] += users[user].3 * u64::from(had[0] + had[1] < 1200);
    });
    tokio::join!(biased; tokio::task::unconstrained(join_all(requests)), async { drop(first) });
    had.into_inner()
}

#[tokio::test]
async fn users_share_measured_time_by_weight_however_much_they_queue() {
    for (users, expected) in [
        ([(1.0, 5000, 20, 20), (1.0, 400, 3, 3)], [600, 600]),
        ([(3.0, 500, 10, 10), (1.0, 500, 10, 10)], [900, 300]),
        ([(1.0, 500, 1, 20), (1.0, 500, 20, 2)], [600, 600]),
    ] {
        let had = shares(users).await;
        assert!((0..2).all(|user| had[user].abs_diff(expected[user]) <= 20), "{users:?} had {had:?}");
    }
}

#[test]
fn the_window_is_measured_in_time() {
    let granted = |cost| {
        let queue = window(2, 8, milliseconds(4));
        let user = User::for_test(1.0);
        let turns: Vec<_> = (0..20).filter_map(|_| queue.turn(&user, cost).now_or_never()).collect();
        assert_eq!(queue.waiting(), 0, "those who gave up still count as waiting");
        turns.len()
    };
    assert_eq!([milliseconds(100), milliseconds(1), Duration::ZERO].map(granted), [2, 4, 8]);
}

#[test]
fn only_two_long_turns_are_out_whoever_asks() {
    let queue = window(2, 8, milliseconds(4));
    let turns = Vec::from_iter(
        (0..5).filter_map(|_| queue.turn(&User::for_test(1.0), milliseconds(1000)).now_or_never()),
    );
    assert_eq!(turns.len(), 2);
}

#[test]
fn a_user_with_a_turn_out_saves_up_no_credit() {
    let queue = window(8, 8, Duration::ZERO);
    let [saver, other] = [1.0; 2].map(User::for_test);
    let _out = queue.turn(&saver, Duration::ZERO).now_or_never();
    std::thread::sleep(EXPECTED_BACK);
    (0..100).for_each(|_| drop(queue.turn(&other, milliseconds(10)).now_or_never()));
    let _next = queue.turn(&saver, Duration::ZERO).now_or_never();
    assert!(queue.state.lock().users[&saver.payer()].served > 0.96);
}

#[test]
fn a_full_window_keeps_no_other_user_out() {
    for (cost, expected) in [(milliseconds(10), 1), (milliseconds(60_000), 4)] {
        let queue = window(2, 8, milliseconds(4));
        let [hog, other] = [1.0; 2].map(User::for_test);
        let take = |user, cost| Vec::from_iter((0..20).filter_map(|_| queue.turn(user, cost).now_or_never()));
        let _held = take(&hog, cost);
        std::thread::sleep(EXPECTED_BACK);
        assert_eq!(take(&other, milliseconds(1)).len(), expected);
    }
}

#[tokio::test]
async fn a_brief_call_does_not_wait_while_a_newcomer_spends_saved_up_time() {
    for (cost, expected) in [(BRIEF_TURN, 1), (milliseconds(1), 26)] {
        let queue = window(1, 1, Duration::ZERO);
        let [caller, newcomer] = [1.0; 2].map(User::for_test);
        drop(queue.turn(&caller, milliseconds(100)).await);
        let first = queue.turn(&caller, Duration::from_micros(500)).await;
        let order = Mutex::new(Vec::new());
        let requests = std::iter::repeat_n((&newcomer, milliseconds(1)), 50).chain([(&caller, cost)]);
        let requests = requests.map(async |(user, cost)| {
            let _turn = queue.turn(user, cost).await;
            order.lock().push(user.payer());
        });
        tokio::join!(biased; tokio::task::unconstrained(join_all(requests)), async { drop(first) });
        let place = order.lock().iter().position(|&payer| payer == caller.payer());
        assert_eq!(place, Some(expected), "for {cost:?}");
    }
}

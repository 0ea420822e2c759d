//! Shares the devices among users. It knows neither sockets nor CUDA.
//!
//! A command goes from [`commands`] through the [`scheduler`] to the [`supervisor`], which talks to the workers.
//! [`leases`] holds what each caller owns, and [`users`] holds their quotas. [`parking`] moves idle leases off the
//! devices, and [`state`] keeps them through a restart.

pub mod clock;
pub mod commands;
pub mod kernels;
pub mod leases;
pub mod logging;
pub mod parking;
pub mod poller;
pub mod scheduler;
pub mod settings;
pub mod state;
pub mod supervisor;
pub mod users;

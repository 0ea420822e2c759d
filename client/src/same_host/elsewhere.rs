//! Servers run on Linux, so on another system no offer is for this machine, and none of these can exist.

use std::time::Duration;

use telegpu_graph::Result;
use telegpu_proto::v1::SameHostOffer;

use crate::commands::Commands;

#[derive(Clone)]
pub enum Door {}

pub enum Shortcut {}

pub struct SharedRegion {
    pub number: u64,
    pub memory: Box<[u8]>,
}

impl Door {
    pub fn accept(_: SameHostOffer) -> Option<Self> {
        None
    }

    pub async fn shortcut(&self, _: Duration) -> Result<Shortcut> {
        match *self {}
    }

    pub async fn region(&self, _: u64) -> Result<SharedRegion> {
        match *self {}
    }
}

impl Shortcut {
    pub async fn carry(self, _: &Commands) {
        match self {}
    }
}

pub fn prefer_huge_pages(_: &mut [u8]) {}

//! Stands in for the same-host transport on systems other than Linux. Servers run only on Linux, so none of
//! these values can exist there.

use std::io;

use telegpu_graph::Result;
use telegpu_proto::v1::{ExecuteResponse, SameHostOffer};

#[derive(Clone, PartialEq)]
pub enum LocalSocket {}

pub enum Ring {}

#[derive(Clone)]
pub struct RegionName {
    pub number: u64,
    pub socket: LocalSocket,
}

pub struct SharedRegion {
    pub name: RegionName,
    pub memory: Box<[u8]>,
}

impl LocalSocket {
    pub fn accept(_: SameHostOffer) -> Option<Self> {
        None
    }

    pub async fn open_ring(&self) -> Result<Ring> {
        match *self {}
    }

    pub async fn region(&self, _: u64) -> Result<SharedRegion> {
        match *self {}
    }
}

impl Ring {
    pub async fn drive(&self, _: impl Future<Output = ()>) {
        match *self {}
    }

    pub fn has_news(&self) -> bool {
        match *self {}
    }

    pub fn start_polling(&self) {
        match *self {}
    }

    pub fn stop_polling(&self) {
        match *self {}
    }

    pub fn is_full(&self) -> bool {
        match *self {}
    }

    pub fn send_batch(&self, _: impl FnMut(&mut Vec<u8>) -> bool) -> io::Result<()> {
        match *self {}
    }

    pub fn receive(&self) -> io::Result<Option<ExecuteResponse>> {
        match *self {}
    }
}

pub fn prefer_huge_pages(_: &mut [u8]) {}

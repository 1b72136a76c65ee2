"""The vocabulary of the task families. Any noun of a list fits any slot for that list."""

PEOPLE = (
    "actor adult agent archer artist athlete author baker banker builder captain citizen client coach cook critic "
    "customer dancer dentist designer director doctor driver editor engineer expert farmer gardener guard guest "
    "guide historian hunter judge lawyer leader manager merchant miner musician neighbor nurse officer owner painter "
    "parent photographer pilot player poet reader reporter rider runner sailor scholar scientist singer soldier "
    "speaker student surgeon swimmer teacher tourist trader traveler visitor volunteer voter worker writer"
).split()

IRREGULAR_PEOPLE = "child fisherman gentleman man person policeman woman".split()

THINGS = (
    "bag basket bell bench bicycle blanket boat book bottle bowl box bridge cabinet camera car carpet chair clock "
    "coat computer cup desk door drum engine fence flag gate guitar hat jacket key ladder lamp map mirror painting "
    "piano picture plate radio roof rope shirt table tent truck vase wagon window"
).split()

NAMES = (
    "Adam Alan Alex Alice Amy Anna Ben Bob Carl Carol Chris Clara Dan David Diana Emily Emma Eric Eva Frank George "
    "Grace Hannah Harry Helen Henry Ivan Jack James Jane John Julia Kate Kevin Laura Leo Lily Lisa Lucy Luke Maria "
    "Mark Martin Mary Max Maya Mike Nancy Omar Paul Peter Rachel Robert Rose Ruth Sam Sarah Simon Sofia Susan Tom"
).split()

STATES = (
    "afraid alone angry asleep awake bored brave busy calm careful cold curious early excited famous free happy "
    "healthy home honest hungry inside kind late lost lucky nervous outside polite proud quiet ready rich sad safe "
    "sick strong tall thirsty tired upstairs warm worried young"
).split()

TRAITS = "angry brave busy calm clever famous friendly happy honest kind new old polite proud quiet tall young".split()

INTRANSITIVE_VERBS = (
    "agree arrive blush complain cough cry dance dream eat frown hesitate hurry jump laugh leave listen pray read "
    "relax rest return run shout sigh sing sit sleep smile sneeze speak stand stay study swim talk travel wait walk "
    "wave whisper win work worry write"
).split()

# Verbs that take a person, a thing, or a preposition and a person.
PERSON_VERBS = (
    "admire avoid blame call follow greet help hire invite know meet praise see teach thank trust visit warn"
).split()
THING_VERBS = (
    "borrow break bring build buy carry choose clean find fix hide inspect lift lose move paint repair sell take wash"
).split()
PREPOSITIONAL_VERBS = (
    "agree with,argue with,dance with,laugh at,listen to,look at,look for,speak to,talk to,vote for,wait for,work for"
).split(",")

PLACES = "above behind below beside near opposite".split()
MODALS = "can could might must should will would".split()
